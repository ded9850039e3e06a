"""One root cause from nodes whose histories would take hours, or a cluster, to live through."""

import itertools
import time
from argparse import Namespace

import pytest

from rankwatch.cli.hosts import _ask_and_merge
from rankwatch.cli.hosts.exchange import REPLY, Exchange, encode, line
from rankwatch.diagnosis.nodes import condense, could_be_one_job
from rankwatch.diagnosis.nodes.node_report import finding_in_brief
from rankwatch.model.nodes import SILENT, Clock, FindingSummary, NodeReport, NodeResult, Reply
from rankwatch.model.report import Collective, Exit, Job, PythonException, Report, Stall
from rankwatch.model.text import timestamp
from rankwatch.render.answer import render_answer

HOUR = 3600
BEGINNING = time.time() - 10 * HOUR
SRUN = {"launcher": "srun", "rendezvous": "777:0", "slurm_job": "777"}
NUMBERS = itertools.count(1000)


def at(seconds):
    return None if seconds is None else timestamp(int((BEGINNING + seconds) * 1e9))


def entered(count, seconds):
    return Collective("all_reduce", count, at(seconds), library="nccl", communicator="ab12")


def part(rank, cause, ended, started=0, last=None, raised=None, missing=(), host=None, **job):
    """Of a job with one rank on each node. Rank N runs on gpuN."""
    reason = job.pop("reason", None)
    pid, host, lives = next(NUMBERS), host or f"gpu{rank}", cause == "running"
    described = {
        "id": f"{pid}abcdabcdabcd", "state": "running" if lives else "failed", "user": "alice",
        "launcher": "generic", "world_size": 2, "command": "python train.py",
        "program": "train.py", "started": at(started), "rendezvous": "gpu0:29500",
    }  # fmt: skip
    brief = FindingSummary(
        f"{pid}f", f"rank {rank}", "rank", cause, "observed", f"Rank {rank} (pid {pid}): {cause}.",
        pid=pid, rank=rank, attempt=0, time=at(ended), collective=last,
        exit=None if lives else Exit(1, None, at(ended)),
        exception=raised and PythonException(*raised), reason=reason,
    )  # fmt: skip
    whole = Job(**described | job)
    finding = finding_in_brief(NodeReport(host, whole, [brief]), brief, 0).replace(
        missing=list(missing)
    )
    report = Report(1, "libbpf", not lives, whole, None, None if lives else finding, [finding])
    return condense(report, host, [(pid, False)] if lives else [])


def lost(rank, ended, **more):
    return part(rank, "peer_lost", ended, missing=["Which rank that was."], **more)


def silent(name):
    return NodeResult(name, state=SILENT, reason="No route to host")


def why(*known, job=None, now=10 * HOUR):
    """Parts are given oldest first; each node first tells of its latest failure, or its wait."""
    parts = [each for each in known if isinstance(each, NodeReport)]
    failures = {each.name: each for each in known if isinstance(each, NodeResult)}

    def hear(name, question):
        own = [each for each in parts if each.host == name]
        if question.like:
            told = [each for each in own if could_be_one_job(each.job, question.like)]
        elif question.job:
            told = [each for each in own if each.job.id == question.job]
        else:
            told = [each for each in own if each.root_cause][-1:]
            told += [each for each in own if each.job.waiting]
        return failures.get(name) or NodeResult(
            name, Reply(name, at(now), "alice", told), Clock(0, 1e-3)
        )

    def ask(names, question, _):
        return [hear(name, question) for name in names]

    names = sorted({*(each.host for each in parts), *failures})
    return _ask_and_merge(ask, names, Namespace(pid=None, job=job), 20)


def verdict(report):
    return report.root_cause.cause, report.root_cause.host, report.root_cause.confidence


def suspects(report):
    return [each.name for each in report.nodes if each.suspect]


@pytest.mark.parametrize(
    "earlier",
    [
        {"cause": "node_restart", "ended": None, "started": -700 * HOUR},
        {"cause": "killed_by_process", "ended": 10, "started": -2 * HOUR},
    ],
)
def test_earlier_run_is_not_the_cause_of_a_stall(earlier):
    since = 10 * HOUR - 100
    waiting = Stall(at(since), 100, None, "unknown", "It waits for other nodes.", [], [0])
    report = why(
        part(0, "running", None, last=entered(101, since), waiting=waiting),
        part(1, **earlier),
        part(1, "running", None, started=20, last=entered(100, since - 1)),
    )
    assert (report.root_cause, report.job.stall.ranks) == (None, [1])


def test_restart_of_a_node_is_the_cause_of_its_own_run():
    restarted = part(1, "node_restart", None, started=-20)
    assert verdict(why(lost(0, 5 * HOUR), restarted))[:2] == ("node_restart", "gpu1")


@pytest.mark.parametrize("last", [entered(9000, 5 * HOUR - 1), None])
def test_false_start_yields_to_the_real_one(last):
    crashed = part(0, "segfault", 5 * HOUR, last=last)
    false_start = part(1, "python_exception", 6, started=5)
    report = why(crashed, false_start, lost(1, 5 * HOUR + 1, started=30), job=crashed.job.id)
    assert verdict(report) == ("segfault", "gpu0", "observed")


def test_failure_that_the_others_outlived_is_only_inferred():
    report = why(lost(0, HOUR, last=entered(9000, HOUR - 1)), part(1, "segfault", 6))
    assert report.root_cause.confidence == "inferred"
    assert report.root_cause.missing[0].startswith("Whether this belongs to the same run")


def test_relaunch_during_a_timeout_is_not_taken_for_the_crash():
    report = why(
        part(0, "collective_timeout", 1600, last=entered(101, 1000)),
        part(1, "segfault", 1000, last=entered(100, 999)),
        part(1, "python_exception", 1599, started=1010),
    )
    assert verdict(report) == ("segfault", "gpu1", "observed")


def test_crash_before_a_peer_has_started_belongs_to_its_step():
    crashed = part(0, "python_exception", 0.4, **SRUN)
    timed_out = part(1, "collective_timeout", 601, started=1.5, **SRUN)
    report = why(crashed, timed_out, silent("gpu7"), now=700)
    assert (verdict(report), suspects(report)) == (("python_exception", "gpu0", "observed"), [])


def test_no_suspect_while_a_part_that_was_left_out_has_the_ranks():
    timed_out = part(1, "collective_timeout", 601, started=1.5)
    assert not suspects(why(part(0, "python_exception", 0.4), timed_out, silent("gpu7"), now=700))


@pytest.mark.parametrize("other_command", ["python train.py --lr 2", "python train.py"])
def test_jobs_of_a_sweep_are_kept_apart(other_command):
    mpi = {"launcher": "mpirun", "rendezvous": None}
    other = mpi | {"command": other_command}
    report = why(
        lost(0, 1000.5, **mpi),
        part(1, "segfault", 1000, started=0.6, **mpi),
        lost(0, 300.5, started=0.1, host="gpu2", **other),
        part(1, "cuda_oom", 300, started=0.4, host="gpu3", **other),
    )
    assert verdict(report) == ("segfault", "gpu1", "observed")


NO_ROUTE = "DistBackendError", "ncclSystemError: Connect to 10.0.0.3<41234> : No route to host"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            {"cause": "collective_timeout", "ended": 1600, "last": entered(101, 1000)},
            {"cause": "peer_lost", "ended": 1020, "last": entered(100, 999), "missing": ["Who."]},
        ),
        (
            {"cause": "peer_lost", "ended": 1000, "missing": ["Who."]},
            {"cause": "python_exception", "ended": 1030, "raised": NO_ROUTE},
        ),
        ({"cause": "scheduler", "ended": 1000, "missing": ["Slurm's reason."]},) * 2,
        ({"cause": "network_error", "ended": 1000},) * 2,
    ],
    ids=["one collective behind", "no route", "stopped by Slurm", "network error"],
)
def test_survivors_of_a_dead_node_are_not_blamed(first, second):
    report = why(part(0, world_size=3, **first), part(1, world_size=3, **second), silent("gpu2"))
    assert (verdict(report), suspects(report)) == (("unknown", "gpu2", "inferred"), ["gpu2"])


@pytest.mark.parametrize(
    ("cause", "reason", "blamed"),
    [
        ("network_error", "network.ib_no_answer", "gpu1"),
        ("rendezvous_failed", "rendezvous.unreachable", "gpu1"),
        ("network_error", "network.no_interface", "gpu0"),
    ],
)
def test_network_error_comes_after_a_death_unless_no_peer_can_cause_it(cause, reason, blamed):
    report = why(part(0, cause, 1000, reason=reason), part(1, "segfault", 1005))
    assert verdict(report)[1] == blamed


def test_plain_exit_beside_a_dead_node_is_only_inferred():
    assert verdict(why(part(0, "exit_status", 1000), silent("gpu1")))[2] == "inferred"


@pytest.mark.parametrize(
    ("errors", "state"),
    [
        ("Idle sessions are timed out.\nAccess denied by pam_slurm_adopt", "ssh_failed"),
        ("ssh: connect to host gpu1 port 22: No route to host", "silent"),
        ("channel 0: open failed: connect failed: Connection timed out\nstdio failed", "silent"),
        ("Connection timed out during banner exchange", "silent"),
    ],
)
def test_only_ssh_itself_says_that_a_node_is_down(errors, state):
    exchange = Exchange("gpu1", b"")
    exchange.hear_errors(errors.encode())
    assert exchange.outcome(255, 20).state == state


def test_node_whose_daemon_fails_may_hold_the_ranks():
    exchange = Exchange("gpu1", b"")
    exchange.hear(line(REPLY, encode(Reply("gpu1", at(0), error="internal", message="broken"))), 0)
    report = why(lost(0, 1000), exchange.outcome(0, 20), silent("gpu7"))
    assert (report.nodes[1].state, suspects(report)) == ("bad_reply", [])


@pytest.mark.parametrize(
    ("message", "confidence"), [("bad shape 4x8", "observed"), ("ECC error", "inferred")]
)
def test_exceptions_of_one_type_can_differ(message, confidence):
    first = part(0, "python_exception", 1000, raised=("RuntimeError", "bad shape 16x8"))
    second = part(1, "python_exception", 1000.3, raised=("RuntimeError", message))
    assert verdict(why(first, second)) == ("python_exception", "gpu0", confidence)


def test_hang_does_not_follow_from_a_later_crash():
    stall = Stall(at(1000), 600, "hang_blocked", "inferred", "Rank 1 was blocked.", [1], [])
    hung = part(1, "hang_blocked", 1000, last=entered(100, 999), stall=stall)
    report = why(part(0, "segfault", 1600, last=entered(101, 1000)), hung)
    assert report.root_cause.confidence == "inferred"
    assert [each.caused_by for each in report.findings] == [None, None]
    assert "Why the job had hung 10 min before this" in render_answer(report)
