"""`why --hosts`: asks the nodes which job is meant, and then for the rest of that job."""

import gc
from argparse import Namespace
from collections.abc import Callable

from rankwatch.cli.hosts.names import nodes_to_ask
from rankwatch.diagnosis.nodes import find_job, gather_job, job_around, merge
from rankwatch.model.errors import BadRequest, NotFound, RankwatchError, Unreachable
from rankwatch.model.messages import join, msg
from rankwatch.model.nodes import (
    NO_RECORDS,
    NO_SUCH_JOB,
    Clock,
    MergedReport,
    NodeResult,
    NodeState,
    Question,
)
from rankwatch.model.report import Report
from rankwatch.render.nodes import describe_states

DEFAULT_TIMEOUT = 20
_LONGEST_TIMEOUT = 86400
_OTHER_PODS = msg(
    "The job's other pods ran on other nodes. To see them too, set up a fleet store: docs/fleet.md."
)


def why_across_nodes(arguments: Namespace, translatable: bool = False) -> MergedReport:
    if arguments.log is not None:
        raise BadRequest(
            msg(
                "--log cannot be used with --hosts or --hostfile; give the log alone, or ask the "
                "nodes about a pid from the log"
            )
        )
    try:
        from rankwatch.cli.hosts.ssh import ask
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("ClusterShell"):
            raise
        raise BadRequest(
            msg(
                "asking other nodes needs ClusterShell, on this node only: pip install "
                "ClusterShell (it is rankwatch's extra 'hosts')"
            )
        ) from None
    names = nodes_to_ask(arguments.hosts, arguments.hostfile)
    timeout = min(arguments.timeout or DEFAULT_TIMEOUT, _LONGEST_TIMEOUT)

    # Searching the records of thousands of nodes for cycles would take a third of the merge.
    gc.disable()
    try:
        return _ask_and_merge(ask, names, arguments, timeout, translatable)
    finally:
        gc.enable()


def why_across_pods(report: Report, translatable: bool = False) -> Report:
    """Return the report with those of the job's other pods on this node, if it has any."""
    from rankwatch.cli.hosts.remote import reply_to

    reply = reply_to(Question(like=report.job, translatable=translatable))
    if report.job.id not in [part.job.id for part in reply.parts]:
        return report
    results = [NodeResult(reply.host, reply, Clock(0.0, 0.0))]
    match = job_around(results, report.job.id)
    match.others = []
    return merge(match, results, _OTHER_PODS) if match.views[1:] else report


def _ask_and_merge(
    ask: Callable[[list[str], Question, int], list[NodeResult]],
    names: list[str],
    arguments: Namespace,
    timeout: int,
    translatable: bool = False,
) -> MergedReport:
    results = ask(names, Question(arguments.pid, arguments.job, translatable=translatable), timeout)
    if arguments.job is not None:
        _check_that_one_job_is_meant(arguments.job, results)
    match = find_job(results)
    if not match:
        raise _nothing_found(arguments, results)
    if match.missing or match.may_be_mixed:
        speakers = {result.name: result.reply.host for result in results if result.reply}
        question = Question(
            like=match.anchor.job, heard=sorted(set(speakers.values())), translatable=translatable
        )
        with_records = [result.name for result in results if result.reply and not result.state]
        again = {result.name: result for result in ask(with_records, question, timeout)}
        known = {view.node for view in match.views}
        # A node that has given its part is not missed if it fails to give it again.
        results = [
            later if (later := again.get(first.name)) and not (later.state and first.name in known)
            else first
            for first in results
        ]  # fmt: skip
        match = gather_job(match, results)
    return merge(match, results)


def _check_that_one_job_is_meant(prefix: str, results: list[NodeResult]) -> None:
    replies = [result.reply for result in results if result.reply]
    ids = {part.job.id for reply in replies for part in reply.parts if prefix not in part.job.names}
    if len(ids) > 1 or any(reply.error == BadRequest.code for reply in replies):
        raise BadRequest(
            msg("several job ids begin with {prefix}; give more of the id", prefix=prefix)
        )


def _nothing_found(arguments: Namespace, results: list[NodeResult]) -> RankwatchError:
    states = [
        NodeState(result.name, result.state or NO_SUCH_JOB, result.reason) for result in results
    ]
    told = join(describe_states(states), msg("; "))
    if not any(node.state in (NO_SUCH_JOB, NO_RECORDS) for node in states):
        return Unreachable(msg("no node could be asked. {states}", states=told))
    if all(node.state != NO_SUCH_JOB for node in states):
        return Unreachable(msg("no node that answered has any records. {states}", states=told))
    if arguments.pid is not None:
        return NotFound(
            msg("no node has a record of pid {pid}. {states}", pid=arguments.pid, states=told)
        )
    if arguments.job is not None:
        job = arguments.job[:64]
        return NotFound(msg("no node has a record of job '{job}'. {states}", job=job, states=told))
    return NotFound(
        msg("no node has a record of a failure or stall of yours. {states}", states=told)
    )
