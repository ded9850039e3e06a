"""Decides whether a recorded job is the one that a log tells of. In doubt it is not."""

from rankwatch.diagnosis.logs.clock import CLOCK_SKEW, falls_within, same_host
from rankwatch.diagnosis.logs.death import Death
from rankwatch.diagnosis.logs.root_cause import Failure
from rankwatch.diagnosis.retry import with_retry_advice
from rankwatch.diagnosis.rules.exits import SIGNAL_CAUSES
from rankwatch.model.causes import CAUSES, cause_info
from rankwatch.model.logs import LogTraceback, Stamp
from rankwatch.model.report import Finding, Job, Report
from rankwatch.model.text import seconds_of, signal_name

# Seconds. torchrun rounds down, and a launcher takes a moment to notice.
_EARLY, _LATE = 3, 10
_LONGEST_DAY = 14 * 3600


def could_hold(failure: Failure, job: Job) -> bool:
    """A cheap test, for jobs that no pid led to."""
    stamp = _when(failure)
    if not stamp or not job.started or job.state == "completed":
        return False
    return seconds_of(job.started) <= stamp.utc + _LONGEST_DAY


def answer_from_record(failure: Failure, from_log: Report, records: list[Report]) -> Report | None:
    """A record's `subject`, if it has one, is what the root's pid led to."""
    fitting = [(each, found) for each in records if (found := _counterpart(failure, each))]
    if len(fitting) > 1 and (stamp := _when(failure)):
        fitting = [each for each in fitting if _time_fits(stamp, *each, any_zone=False)]
    if len(fitting) != 1:
        return None
    record, origin = fitting[0]
    while cause := record.finding(origin.caused_by):
        origin = cause
    root = record.root_cause
    if root and origin.attempt in (None, root.attempt):
        origin = record.finding(root.id) or origin
    only_a_status = _is_undecided(origin) or _is_inferred_from_its_signal(origin)
    if from_log.root_cause and only_a_status and origin is fitting[0][1]:
        record = _completed_by(record, origin, from_log.root_cause)
    return record.replace(subject=origin.id, other_matches=[])


def _counterpart(failure: Failure, record: Report) -> Finding | None:
    """The finding for the log's root, if the log and the record agree in all that both have."""
    root = failure.root
    by_pid = {pid: each for each in record.findings for pid in (each.ns_pid, each.pid) if pid}
    named = [
        (each, by_pid[each.pid])
        for each in failure.deaths
        if each.pid in by_pid and each.pid and same_host(each.host, root.host) is not False
    ]
    if not all(_agree(*pair) for pair in named):
        return None
    shared = [pid for pid in failure.pids if pid in by_pid]
    options = [by_pid[pid] for pid in failure.suspects if pid in by_pid]
    # A wrapper shell, or a worker that merely exited, is on record under its rank.
    if root.pid and not options and (stand_in := record.finding(record.subject)):
        options, shared = [stand_in], [root.pid]
        root = root if root.role == "rank" else Death()
    elif not failure.suspects:
        options = [each for each in record.findings if each.role != "launcher"]
        options = record.findings if root.role == "launcher" else options
    options = [each for each in options if _failed(each) and _agree(root, each)]
    if root.traceback and not root.has_status and not shared:
        options = [each for each in options if each.exit and each.exit.code == 1]
    options.sort(key=lambda each: (each.caused_by is not None, -(each.attempt or 0)))
    for finding in options:
        if _host_fits(failure, finding) and _circumstances_fit(failure, record, finding, shared):
            return finding
    return None


def _is_undecided(finding: Finding) -> bool:
    """Whether it has only a status. A cause from a newer daemon is not for a log to replace."""
    return finding.cause in CAUSES and CAUSES[finding.cause].family == "undecided"


def _is_inferred_from_its_signal(finding: Finding) -> bool:
    seen = finding.confidence == "observed" or finding.sender or finding.fault
    return finding.cause in SIGNAL_CAUSES.values() and not seen


def _failed(finding: Finding) -> bool:
    end = finding.exit
    return bool(end and (end.code or end.signal or finding.signal))


def _agree(death: Death, finding: Finding) -> bool:
    slots = (death.rank, finding.rank), (death.local_rank, finding.local_rank)
    # Children of mp.spawn and the like are on record as workers of a job of one.
    if finding.role == "rank" and any(None not in pair and pair[0] != pair[1] for pair in slots):
        return False
    if death.traceback and finding.exception and not _same_exception(death.traceback, finding):
        return False
    end = finding.exit
    if not death.has_status or not end or (end.code is None and end.signal is None):
        return True
    signal = signal_name(death.signal) if death.signal else None
    if death.clue("signalled"):
        return signal == finding.signal or _is_undecided(finding)
    return (death.code is not None and death.code == end.code) or bool(
        signal and signal == end.signal
    )


def _same_exception(logged: LogTraceback, finding: Finding) -> bool:
    """A message is cut and rewrapped in a log; the type and the lines are not."""
    assert finding.exception
    types = {each.type.rpartition(".")[2] for each in (logged.exception, finding.exception)}
    lines = [{each.line for each in stack} for stack in (logged.stack, finding.stack)]
    return len(types) == 1 and (not all(lines) or lines[0] <= lines[1] or lines[1] <= lines[0])


def _host_fits(failure: Failure, finding: Finding) -> bool:
    if same_host(failure.host, finding.host) is not False:
        return True
    # A container has a name of its own. Its pids recur in every run, so time has to decide.
    return _is_contained(failure, finding) and failure.stamp is not None


def _is_contained(failure: Failure, finding: Finding) -> bool:
    return finding.ns_pid != finding.pid and finding.ns_pid in failure.pids


def _circumstances_fit(
    failure: Failure, record: Report, finding: Finding, shared_pids: list[int]
) -> bool:
    modified = failure.log.modified
    if modified and finding.time and seconds_of(finding.time) > modified + CLOCK_SKEW:
        return False
    if shared_pids and failure.stamp:
        return _time_fits(failure.stamp, record, finding, any_zone=True)
    if shared_pids and not _is_contained(failure, finding):
        return True
    if not shared_pids:
        if failure.pids and (failure.suspects or failure.launcher == "torchrun"):
            return False
        if record.job.launcher == "torchrun" and failure.launcher not in ("torchrun", None):
            return False
        # Every run's bystanders print the same, so the log has to show the exception that began it.
        if not _has_the_root_exception(failure, record):
            return False
        if failure.program and not _runs(failure.program, record.job, finding):
            return False
        # A file's time is also that of a copy, so by itself it proves too little.
        if not (failure.program or failure.stamp or same_host(failure.host, finding.host)):
            return False
    stamp = _when(failure)
    return bool(stamp and _time_fits(stamp, record, finding, any_zone=False))


def _has_the_root_exception(failure: Failure, record: Report) -> bool:
    root = record.root_cause
    if not root or not root.exception:
        return True
    return any(each.traceback and _same_exception(each.traceback, root) for each in failure.deaths)


def _runs(program: str, job: Job, finding: Finding) -> bool:
    words = f"{job.program} {job.command} {finding.command}".split()
    return any(each.rpartition("/")[2] == program for each in words)


def _when(failure: Failure) -> Stamp | None:
    modified = None if failure.episode.went_on else failure.log.modified
    return failure.stamp or (Stamp(modified, modified, zoned=True) if modified else None)


def _time_fits(stamp: Stamp, record: Report, finding: Finding, *, any_zone: bool) -> bool:
    # The launcher belongs to no attempt, and ends with the last.
    last = max(each.attempt or 0 for each in record.findings)
    attempts = (finding.attempt,) if finding.attempt not in (None, last) else (None, last)
    together = [each for each in record.findings if each.attempt in attempts]
    times = [each.time for each in together] + [each.exit and each.exit.time for each in together]
    moments = [seconds_of(each) for each in times if each]
    return bool(moments) and falls_within(
        stamp, min(moments) - _EARLY, max(moments) + _LATE, any_zone=any_zone
    )


def _completed_by(record: Report, finding: Finding, logged: Finding) -> Report:
    """Where the record has only a status, the log may have the exception or the killer."""
    contradicted = cause_info(logged.cause).by_oom_killer and finding.ruled_out
    if _is_undecided(logged) or contradicted or finding.fault:
        return record
    fields = (
        "cause",
        "reason",
        "confidence",
        "summary",
        "advice",
        "basis",
        "ruled_out",
        "exception",
        "stack",
    )
    better = finding.replace(**{name: getattr(logged, name) for name in fields}, missing=[])
    root = record.root_cause
    completed = record.replace(
        root_cause=better if root and root.id == finding.id else root,
        findings=[better if each is finding else each for each in record.findings],
    )
    return with_retry_advice(completed)
