"""Errors of the rendezvous and the network: what is quoted, and who is blamed."""

import signal

import pytest

from rankwatch.diagnosis import diagnose
from rankwatch.diagnosis.known_errors import BY_REASON, classify
from rankwatch.model.evidence import RankSlot, RankValues
from rankwatch.model.process import SECOND, ProcessExit
from support.endings import FAILURE, RANK, job_that_ended, job_that_raised, traceback_text

STORE_FAILED = (
    "torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection to the "
    "C10d store has failed. See inner exception for details."
)
REMOTE_ERROR = (
    "NCCL error: remote process exited or there was a network error, NCCL version 2.21.5\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
    "prematurely.\nLast error:\n"
)
NO_ANSWER = (
    "NET/IB : Got completion from peer 10.0.0.3<41234> with status=12 opcode=129 len=0 vendor err "
    "129 (Recv) localGid ::ffff:10.1.0.2 remoteGids::ffff:10.1.0.3 hca mlx5_0"
)


def root_of(*errors):
    return diagnose(job_that_ended(traceback_text(*errors), 1 << 8)).root_cause


def test_address_is_quoted_from_the_exception_that_torchrun_wraps():
    root = root_of(BY_REASON["rendezvous.unreachable"].example, STORE_FAILED)
    assert root.cause == "rendezvous_failed"
    assert "(10.0.0.1, 29400)" in root.summary and "another rank" not in root.summary


@pytest.mark.parametrize(
    ("errors", "cause"),
    [
        (["DistNetworkError: failed to recv, got 0 bytes", STORE_FAILED], "peer_lost"),
        ([f"torch.distributed.DistBackendError: {REMOTE_ERROR}"], "peer_lost"),
        ([BY_REASON["network.gloo_connect"].near_miss], "peer_lost"),
        ([BY_REASON["rendezvous.ranks_missing"].near_miss], "collective_timeout"),
        ([BY_REASON["port.in_use"].example], "python_exception"),
    ],
)  # fmt: skip
def test_look_alikes_keep_their_cause(errors, cause):
    assert root_of(*errors).cause == cause


@pytest.mark.parametrize("is_in_cpp", [False, True])
def test_peer_and_status_are_quoted_from_a_later_line(is_in_cpp):
    words = REMOTE_ERROR + NO_ANSWER
    job = job_that_raised(f"torch.distributed.DistBackendError: {words}")
    if is_in_cpp:
        output = f"terminate called after throwing an instance of 'c10::Error'\n  what():  {words}"
        job = job_that_ended(output, signal.SIGABRT)
    root = diagnose(job).root_cause
    assert root.cause == "network_error"
    assert '"Got completion from peer 10.0.0.3<41234> with status=12"' in root.summary


@pytest.mark.parametrize(
    "words",
    [NO_ANSWER, "NET/IB : Got completion from peer 10.0.0.3<41234> with error 12, opcode 0, len 0"],
)
def test_bare_warning_in_older_forms(words):
    line = f"gpu1:52:260 [4] transport/net_ib.cc:1698 NCCL WARN {words}"
    assert classify(line).reason == "network.ib_no_answer"


@pytest.mark.parametrize("reason", ["network.ib_no_answer", "rendezvous.unreachable"])
@pytest.mark.parametrize(("tier", "later"), [("libbpf", -SECOND), ("procfs", SECOND)])
def test_rank_that_died_is_blamed_first(reason, tier, later):
    """Without probes, a death can be noticed after the error that it led to."""
    example = BY_REASON[reason].example.replace("NCCL WARN", "RuntimeError:")
    job = job_that_raised(example, tier=tier)
    key, first = RANK._replace(pid=4243), job.members[RANK]
    job.members[key] = first.replace(
        process=first.process.replace(key=key),
        seat=RankSlot(RankValues("generic", 1, 2), 0, key),
        output=None,
        exit=ProcessExit(FAILURE + later, int(signal.SIGSEGV)),
    )
    report = diagnose(job)
    victim = next(each for each in report.findings if each.rank == 0)
    assert (report.root_cause.rank, report.root_cause.cause) == (1, "segfault")
    assert (victim.reason, victim.caused_by) == (reason, report.root_cause.id)
