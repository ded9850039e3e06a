"""`why --log`: from the record of the job that a log tells of, or else from the log itself."""

from collections.abc import Callable
from contextlib import suppress

from rankwatch.cli.output import complain
from rankwatch.client import NoDaemon
from rankwatch.client.node import NodeClient
from rankwatch.diagnosis.logs import (
    Failure,
    Reading,
    answer_from_record,
    could_hold,
    failure_in,
    read_last_failure,
    report_from_log,
)
from rankwatch.model.errors import NotFound, Unreachable
from rankwatch.model.listings import JobRow
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.report import Report
from rankwatch.model.requests import Why
from rankwatch.model.text import headline, printable
from rankwatch.query.reports import Queries
from rankwatch.sources.logs import read_logs
from rankwatch.sources.logs.local_evidence import read_traces
from rankwatch.store import Store, state_folder

_PIDS_TRIED = 8
_JOBS_TRIED = 200
# A record with such a cause says less than Flight Recorder dumps that decide a hang.
_VAGUE = ("collective_timeout", "unknown")


def explain_log(path: str | list[str], open_store: Callable[[Exception], Queries]) -> Report:
    paths = [path] if isinstance(path, str) else path
    reading = read_last_failure(read_logs(paths))
    if not reading.episode:
        raise NotFound(_no_failure(paths, reading))
    failure = failure_in(reading.episode)
    failure.gaps = reading.gaps
    from_log = report_from_log(failure, read_traces())

    def from_daemon() -> list[Report]:
        client = NodeClient()
        return _records(failure, lambda query: client.why(query.pid, job=query.job), client.jobs)

    def from_store() -> list[Report]:
        if not Store.may_exist(state_folder()):
            return []
        store = open_store(NoDaemon())
        return _records(failure, store.why, store.jobs)

    for source in (from_daemon, from_store):
        try:
            if answer := answer_from_record(failure, from_log, source()):
                is_vague = answer.root_cause and answer.root_cause.cause in _VAGUE
                is_outdone = is_vague and failure.hang and failure.hang.is_from_dumps
                return from_log if is_outdone else answer
        except NoDaemon:
            continue
        except Unreachable as error:
            complain(msg("{problem}; continuing without its records", problem=error))
    return from_log


def _no_failure(paths: list[str], reading: Reading) -> str:
    log = msg("standard input") if paths == ["-"] else printable(paths[0])
    if others := len(paths) - 1:
        log = plural(
            others, "{path} or the {count} other", "{path} or the {count} others", path=log
        )
    if reading.is_empty and not reading.gaps:
        text = msg(
            "no failure found in {log}: it is empty (launchers write to stderr; 2>&1 keeps that)",
            log=log,
        )
    elif reading.is_cut:
        text = msg(
            "no failure found in {log}: it ends within a traceback, so include the lines that "
            "follow",
            log=log,
        )
    elif reading.ends_in_nan:
        text = msg(
            "no failure found in {log}, but its last steps have a NaN loss or gradient: the "
            "training has diverged",
            log=log,
        )
    elif error := reading.last_error:
        told = headline(error.exception.type, error.exception.message)
        text = msg(
            "no failure found in {log}; it has a traceback, but nothing shows that the error was "
            "fatal ({error})",
            log=log,
            error=told,
        )
    else:
        text = msg("no failure found in {log}", log=log)
    return msg("{problem}. {gaps}", problem=text, gaps=join(reading.gaps)) if reading.gaps else text


def _records(
    failure: Failure, why: Callable[[Why], Report], jobs: Callable[[int], list[JobRow]]
) -> list[Report]:
    """Returns every job that might be the log's. One found by the root's pid keeps its subject."""
    found: dict[str, Report] = {}
    for pid in failure.pids[:_PIDS_TRIED]:
        with suppress(NotFound):
            report = why(Why(pid, None))
            subject = report.subject if pid == failure.root.pid else None
            found.setdefault(report.job.id, report.replace(subject=subject))
    more = [match.job for report in found.values() for match in report.other_matches]
    # Only a few other matches are listed, and a container has the same pids in every run.
    if more or not (found or failure.suspects):
        more += [row.id for row in jobs(_JOBS_TRIED) if could_hold(failure, row)]
    for job in set(more) - found.keys():
        with suppress(NotFound):
            found[job] = why(Why(None, job))
    return list(found.values())
