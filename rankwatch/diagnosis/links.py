"""Finds the worker or helper whose end made another process fail.

That one ended shortly before does not make it the cause. The other has to have named it, waited
for it or lost a connection, and the job must have made no steps in between.
"""

import re
from signal import SIGKILL, SIGPIPE, SIGTERM

from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.no_ebpf.order import signal_told_by
from rankwatch.diagnosis.principal import passes_on, was_cleaned_up
from rankwatch.diagnosis.raised import (
    blames_a_child,
    could_follow_a_workers_death,
    got_no_answer,
    is_lost_connection,
    is_lost_peer,
    says_nothing,
    workers_named,
)
from rankwatch.diagnosis.symptoms import (
    INTERPRETER_SHUTDOWN,
    PEER_REACTION,
    PROMPTLY,
    SHUTDOWN_SIGNALS,
    ended_by_itself,
)
from rankwatch.model.last_moments import STEPS_TO_SURVIVE
from rankwatch.model.process import CLOCK_TICK, SECOND
from rankwatch.model.text import is_multiprocessing, script_of

# A process's pipes and sockets close before its exit shows.
_EXITING = SECOND // 4
_AT_ONCE = SECOND // 2
_REMOTE = re.compile(r"(host='|https://)(?!localhost|127\.|0\.0\.0\.0)[\w-]+\.[a-z]")


def find_lost_worker(case: Case, family: list[Case]) -> Case | None:
    """Return the worker or helper whose death made this rank, wrapper or launcher fail."""
    failed = [each for each in family if each.member.role == "worker" and each.failed]
    named = workers_named(case.raised) if case.raised else set()
    if blamed := [each for each in failed if each.member.process.ns_pid in named]:
        return min(blamed, key=lambda each: each.time or 0)
    if not failed or not case.time or _was_left_by_a_rank(case):
        return None
    earlier = [each for each in failed if each.time and _lead(each, case) >= -_slack(each, case)]
    earlier.sort(key=lambda each: each.time or 0)
    workers = [each for each in earlier if not each.is_helper and not each.was_survived]
    helpers = [each for each in earlier if each.is_helper and _gave_out(each)]
    return _lost_child(case, workers) or _lost_helper(case, helpers)


def _lost_child(case: Case, workers: list[Case]) -> Case | None:
    if not ended_by_itself(case) or not case.member.seat:
        return None
    if case.member.process.is_wrapper:
        passed_on = (each for each in reversed(workers) if passes_on(case, each))
        return next(filter(is_victim, passed_on), None)
    if not case.job.step_times:  # nothing would show that it has worked since
        workers = [each for each in workers if _lead(each, case) <= INTERPRETER_SHUTDOWN]
    victims = [each for each in workers if is_victim(each) or _died_with_a_thread(each, case)]
    if case.raised and case.raised.type.endswith("CalledProcessError"):
        waited_for = [each for each in workers if each.raised or each in victims]
        return next((each for each in waited_for[-1:] if _lead(each, case) <= PROMPTLY), None)
    if case.raised and (blames_a_child(case.raised) or could_follow_a_workers_death(case.raised)):
        raisers = [each for each in workers if each.exit_code and _takes_part(each, case)]
        return _nearest_group(victims) or _nearest_group(raisers)
    if not case.job.node.sees_signals and case.member.output:
        # Without the sender, a SIGKILL may be the rank's own, to a helper that it was done with.
        victims = [each for each in victims if each.exit_signal != SIGKILL or each.is_oom_victim]
    if case.raised:  # it has a reason of its own, which only a lack of memory outweighs
        victims = [each for each in victims if each.is_oom_victim and _lead(each, case) <= SECOND]
    elif case.exit_code and not says_nothing(case):
        return None
    went_on_at = case.member.last_child_at or 0
    unanswered = [
        each
        for each in victims
        if not case.job.steps_after(each.time) and each.exit_time > went_on_at
    ]
    return _nearest_group([each for each in unanswered if _is_close(each, case)])


def _is_close(worker: Case, case: Case) -> bool:
    """A command's status is known at once, whereas a pool's worker is missed only in time."""
    is_a_command = not _takes_part(worker, case) and not case.job.frameworks
    return _lead(worker, case) <= (_AT_ONCE if is_a_command else PROMPTLY)


def is_proven(case: Case, worker: Case) -> bool:
    """Whether its failure is about that very process, and not only about one like it."""
    if not case.raised:
        return not worker.is_helper and passes_on(case, worker)
    if worker.is_helper:
        return worker.key in case.member.disconnected_by
    is_its_kind = _takes_part(worker, case) and could_follow_a_workers_death(case.raised)
    return is_its_kind or blames_a_child(case.raised)


def _nearest_group(workers: list[Case]) -> Case | None:
    """Return the first of those that failed together last: one's death takes a pool down."""
    together = (each for each in workers if _lead(each, workers[-1]) <= _EXITING)
    return next(together, None)


def _takes_part(worker: Case, case: Case) -> bool:
    """Whether it is the kind of child that the error is about, and no mere command."""
    command = worker.member.command
    is_own = is_multiprocessing(command) or command == case.member.command
    return is_own or bool(worker.raised and case.raised and blames_a_child(case.raised))


def _died_with_a_thread(worker: Case, case: Case) -> bool:
    sent = worker.trigger
    return bool(sent and sent.origin == "parent_death" and sent.time < (case.time or 0))


def _lost_helper(case: Case, helpers: list[Case]) -> Case | None:
    if _was_stopped_by_its_script(case):
        helpers = [each for each in helpers if _lead(each, case) <= PROMPTLY]
    elif not _lost_a_server(case):
        return None
    # A client notices only at its next request.
    needed = [each for each in helpers if case.job.steps_after(each.time) <= STEPS_TO_SURVIVE]
    # A server can fail before its client has started, but so can a mere check.
    was_refused = case.raised and "refused" in case.raised.text
    started = case.job.started_at(case.member)
    beside = [
        each
        for each in needed
        if each.exit_time >= started + 5 * CLOCK_TICK
        or (was_refused and script_of(each.member.command) and not each.member.progress)
    ]
    return next(reversed(beside), None)


def _lost_a_server(case: Case) -> bool:
    lost_a_peer = case.raised and is_lost_peer(case.raised)
    is_client = case.member.role == "rank" and ended_by_itself(case)
    return (
        is_client and got_no_answer(case) and not (lost_a_peer or _REMOTE.search(case.last_words))
    )


def _gave_out(helper: Case) -> bool:
    return not was_cleaned_up(helper) and helper.exit_signal != SIGPIPE


def _was_stopped_by_its_script(case: Case) -> bool:
    job = case.job
    if not job.node.sees_signals and not case.trigger:
        return signal_told_by(case) == SIGTERM or (case.exit_signal == SIGTERM and not job.launcher)
    above = [each.key for each in job.ancestors_of(case.member)]
    launcher = job.launcher_member
    sender = case.trigger and case.trigger.sender
    if not sender or (launcher and sender.process.key == launcher.key):
        return False
    lineage = [sender.process, *sender.ancestors[:1]]  # as pkill is the script's child
    return any(each.key in (*above, *job.starters) for each in lineage)


def _was_left_by_a_rank(case: Case) -> bool:
    """That explains its exception better than a worker's death that it had lived with."""
    if not case.raised or not is_lost_connection(case.raised):
        return False
    members = case.job.members
    return any(
        peer in members
        and members[peer].role == "rank"
        and peer != case.key
        and 0 <= case.raised.time - closed <= PEER_REACTION
        for peer, closed in case.member.disconnected_by.items()
    )


def is_victim(worker: Case) -> bool:
    """Whether it died of a signal that its own job did not send on purpose."""
    if not worker.exit_signal or worker.exit_signal == SIGPIPE or worker.raised:
        return False
    if not worker.trigger:
        return worker.exit_signal not in SHUTDOWN_SIGNALS and not was_cleaned_up(worker)
    if worker.trigger.origin in ("parent_death", "namespace_end"):
        return False
    sender = worker.trigger.sender
    if not sender or worker.sent_by_itself(worker.trigger):
        return True
    members = worker.job.members
    return not was_cleaned_up(worker) and (
        sender.process.key not in members
        and not any(members[each.key].seat for each in sender.ancestors if each.key in members)
    )


def _lead(earlier: Case, later: Case) -> int:
    return (later.time or 0) - (earlier.time or 0)


def _slack(worker: Case, case: Case) -> int:
    """How much later than the case its end may have been seen, and yet have come first."""
    is_exact = case.job.node.sees_signals and (worker.trigger or worker.raised)
    return 0 if is_exact or not case.raised or worker.exit_signal == SIGTERM else _EXITING
