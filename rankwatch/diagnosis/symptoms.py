"""Finds when and by which signal each process's end began, which is often before its exit."""

from signal import SIGABRT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case, IndexedJob, sender_key
from rankwatch.diagnosis.no_ebpf.oom_victim import find_counted_kills
from rankwatch.diagnosis.no_ebpf.order import order_without_probes
from rankwatch.diagnosis.no_ebpf.survival import was_survived
from rankwatch.diagnosis.raised import blames_a_child, fatal_traceback, thread_behind
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.process import SECOND, ProcessKey, Signal

SHUTDOWN_SIGNALS = (SIGTERM, SIGINT, SIGHUP, SIGQUIT)
# An exit this soon after a handled shutdown signal is taken to follow from it.
PROMPTLY = 10 * SECOND
# The same, where the exit itself points at the signal: by status, re-raise or escalation.
LONG_SHUTDOWN = 600 * SECOND
# A second fault this soon after a handled one happened inside the handler.
INSIDE_HANDLER = SECOND // 4
# From closing a connection to the failure of the peer that notices, and to one's own exit.
PEER_REACTION = 5 * SECOND
INTERPRETER_SHUTDOWN = 60 * SECOND


def find_symptoms(job: JobEvidence) -> dict[ProcessKey, Case]:
    job = IndexedJob.of(job)
    cases = {key: with_symptom(job, member) for key, member in job.members.items()}
    if launcher := job.launcher_member:
        _find_signal_passed_on(cases[launcher.key], list(cases.values()))
    ranks = [case for case in cases.values() if case.member.role == "rank"]
    _find_orderly_shutdowns(ranks)
    _find_hang_ups(cases)
    if launcher:
        _find_launcher_giving_up(cases[launcher.key], ranks)
    if not job.node.sees_signals:
        find_counted_kills(list(cases.values()))
        order_without_probes(job, list(cases.values()))
    return cases


def with_symptom(job: JobEvidence, member: Member) -> Case:
    """Return the process's case, as far as its own evidence goes."""
    case = Case(job, member)
    _find_trigger(case)
    _find_exception(case)
    return case


def ended_by_itself(case: Case) -> bool:
    """As after an exception, in Python or in C++: what a failure elsewhere makes a rank do."""
    if case.raised:
        return True
    if case.exit_signal == SIGABRT:
        return not case.trigger or case.sent_by_itself(case.trigger)
    return bool(case.exit_code) and not case.trigger


def _find_trigger(case: Case) -> None:
    if case.exit_signal:
        case.fatal = _fatal_signal(case, case.exit_signal)
        case.trigger = case.fatal and (_signal_behind(case, case.fatal) or case.fatal)
    elif case.exit_code and case.time:
        case.trigger = _request_behind_exit(case, case.exit_code, case.time)
    elif case.exit_code == 0 and case.time and case.member.role == "rank":
        # A child of torch.multiprocessing.spawn takes its parent's death for Ctrl-C, and exits 0.
        requests = _shutdown_requests(case, case.time, INTERPRETER_SHUTDOWN)
        case.trigger = next((each for each in requests if each.origin == "parent_death"), None)
        case.failed = bool(case.trigger)
    if case.trigger:
        case.begin_with(case.trigger)


def _find_exception(case: Case) -> None:
    raised = last = fatal_traceback(case)
    if thread := thread_behind(case, raised):
        raised, case.raised_later = thread, last
    if not raised or (case.trigger and case.trigger.time <= raised.time):
        return
    case.failed = True
    if requests := _shutdown_requests(case, raised.time, PROMPTLY):
        case.begin_with(requests[0])
    else:
        case.raised, case.trigger = raised, None
        timeline.put_at(case, raised.time)


def _fatal_signal(case: Case, number: int) -> Signal | None:
    alike = [each for each in case.member.signals if each.number == number]
    unhandled = [each for each in alike if not each.handled]
    if unhandled:
        # Only a namespace's init survives one of these, so the last is the one.
        return unhandled[-1] if case.member.process.ns_pid == 1 else unhandled[0]
    # It was blocked when it was sent, or its handler gave way to the default action.
    end = case.time or 0
    return alike[-1] if alike and end - alike[-1].time <= LONG_SHUTDOWN else None


def _signal_behind(case: Case, fatal: Signal) -> Signal | None:
    """The handled signal of which the fatal one is a re-raise, a repeat or an escalation."""
    earlier = [each for each in case.member.signals if each.handled and each.time < fatal.time]
    faults = [each for each in earlier if each.origin == "fault" and each.thread == fatal.thread]
    if fatal.origin == "fault":
        if not faults:
            return None
        age = fatal.time - faults[-1].time
        repeated = faults[-1].address == fatal.address and age <= PROMPTLY
        return faults[-1] if repeated or (len(faults) == 1 and age <= INSIDE_HANDLER) else None

    if case.sent_by_itself(fatal):
        window = LONG_SHUTDOWN if fatal.number in SHUTDOWN_SIGNALS else PROMPTLY
        for each in reversed(earlier):
            same = each.number == fatal.number and fatal.time - each.time <= window
            if same and not case.sent_by_itself(each):
                return each
        # Crash handlers also end in abort().
        if faults and fatal.number == SIGABRT and fatal.time - faults[-1].time <= INSIDE_HANDLER:
            return faults[-1]
        return next(iter(_shutdown_requests(case, fatal.time, PROMPTLY)), None)

    if fatal.number == SIGKILL and fatal.sender:
        requests = _shutdown_requests(case, fatal.time, LONG_SHUTDOWN)
        return next((each for each in requests if sender_key(each) == sender_key(fatal)), None)
    return None


def _request_behind_exit(case: Case, code: int, end: int) -> Signal | None:
    for each in reversed(case.member.signals):
        if code == 128 + each.number and 0 <= end - each.time <= LONG_SHUTDOWN:
            return each
    return next(iter(_shutdown_requests(case, end, PROMPTLY)), None)


def _shutdown_requests(case: Case, before: int, window: int) -> list[Signal]:
    return [
        each
        for each in case.member.signals
        if each.number in SHUTDOWN_SIGNALS
        and 0 <= before - each.time <= window
        and not case.sent_by_itself(each)
        and not was_survived(case.job, each)
    ]


def _find_signal_passed_on(launcher: Case, cases: list[Case]) -> None:
    """A launcher takes its time to exit; stopping its ranks shows that it obeyed a signal."""
    stops = [
        sent.time
        for case in cases
        if case.member.exit and (case.failed or launcher.failed)
        for sent in case.member.signals
        if case is not launcher and sender_key(sent) == launcher.key
    ]
    for stop in sorted(stops):
        if requests := _shutdown_requests(launcher, stop, PROMPTLY):
            if launcher.time is None or requests[-1].time < launcher.time:
                launcher.begin_with(requests[-1])
                launcher.failed, launcher.raised = True, None
            return


def _find_launcher_giving_up(launcher: Case, ranks: list[Case]) -> None:
    """One that fails by itself stops its ranks first, and prints its exception last."""
    failed = [each for each in ranks if each.failed and each.attempt == each.job.attempt]
    first = min(failed, key=lambda each: each.time or 0, default=None)
    if not launcher.raised or not first or not first.trigger or first.hung_up_on:
        return
    blames_ranks = launcher.raised.type.endswith("ChildFailedError") or blames_a_child(
        launcher.raised
    )
    if sender_key(first.trigger) == launcher.key and not blames_ranks:
        timeline.put_before(launcher, first)


def _find_orderly_shutdowns(ranks: list[Case]) -> None:
    """A rank that obeys a signal may exit with 0, and still take its peers down."""
    failures = [each.time for each in ranks if each.time and ended_by_itself(each)]
    for case in ranks:
        launcher = case.job.launcher_member
        if case.exit_code != 0 or not case.time:
            continue
        for sent in _shutdown_requests(case, case.time, INTERPRETER_SHUTDOWN):
            peer_failed = any(sent.time < time <= case.time + PEER_REACTION for time in failures)
            if peer_failed and not (launcher and sender_key(sent) == launcher.key):
                case.begin_with(sent)
                case.failed = True
                break


def _find_hang_ups(cases: dict[ProcessKey, Case]) -> None:
    """A rank that is shutting down closes its connections, and its peer may then exit first."""
    ranks = {key: case for key, case in cases.items() if case.member.role == "rank"}
    ends = {key: case.time for key, case in ranks.items() if case.failed and case.time}
    self_ended = {key for key in ends if ended_by_itself(ranks[key])}
    for key in self_ended:
        for peer, closed in ranks[key].member.disconnected_by.items():
            if (
                peer in ranks
                and not ranks[peer].failed
                and 0 <= ends[key] - closed <= PEER_REACTION
            ):
                ranks[key].left_by = ranks[peer]
            if peer not in ends or not 0 <= ends[peer] - closed <= INTERPRETER_SHUTDOWN:
                continue
            closer = ranks[peer]
            launcher = closer.job.launcher_member
            overtaken = bool(launcher and sender_key(closer.trigger) == launcher.key)
            reaction = INTERPRETER_SHUTDOWN if peer in self_ended else PEER_REACTION
            if (
                (peer in self_ended or (overtaken and ends[key] < ends[peer]))
                and 0 <= ends[key] - closed <= reaction
                and closed < (closer.time or 0)
            ):
                requests = _shutdown_requests(closer, closed, PROMPTLY)
                if requests and peer not in self_ended:  # it was obeying one when it was stopped
                    closer.begin_with(requests[0])
                else:
                    closer.hung_up_on = ranks[key]
                    timeline.put_at(closer, closed)
