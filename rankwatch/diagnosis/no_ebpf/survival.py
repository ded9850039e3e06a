"""Whether a job went on after a signal that reached `run`, which cannot see what became of it."""

import re
from signal import SIGBUS, SIGFPE, SIGILL, SIGSEGV

from rankwatch.diagnosis.case import Case, IndexedJob
from rankwatch.diagnosis.raised import blames_a_child, fatal_traceback, is_its_own
from rankwatch.diagnosis.rules.signals import is_manager
from rankwatch.model.last_moments import STEPS_TO_SURVIVE
from rankwatch.model.process import SECOND, Signal

# For a signal to be passed down to the ranks, and for their handlers to run.
_REACTION = SECOND
_CRASHES = (SIGSEGV, SIGBUS, SIGILL, SIGFPE)
_TELLS_OF_A_STOP = re.compile(r"(?i:signal|interrupt|terminat|preempt|cancel)|\bSIG[A-Z]+")


def was_survived(job: IndexedJob, sent: Signal) -> bool:
    """Whether it made more steps, or next failed well afterwards and for a reason of its own."""
    if job.node.sees_signals or (sent.sender and is_manager(sent.sender.process)):
        return False
    failures = []
    for member in job.members.values():
        case = Case(job, member)
        if (raised := fatal_traceback(case)) and raised.time >= sent.time:
            if _TELLS_OF_A_STOP.search(raised.type):
                return False
            is_own = is_its_own(raised) and not blames_a_child(raised)
            failures.append((raised.time, is_own and not _TELLS_OF_A_STOP.search(raised.message)))
        elif case.failed and case.exit_time >= sent.time:
            failures.append((case.exit_time, case.exit_signal in _CRASHES))
    time, is_own = min(failures, default=(0, False))
    return made_steps_after(job, sent) or (is_own and time > sent.time + _REACTION)


def made_steps_after(job: IndexedJob, sent: Signal) -> bool:
    return job.steps_after(sent.time + _REACTION) >= STEPS_TO_SURVIVE
