"""NCCL's timeouts in a log, compared across the ranks."""

import pytest

from support.large_jobs import IN_A_COLLECTIVE, timeout, torchruns_account, traceback
from support.logs import answer, explain

STEPS = "step 7 loss 2.1\nstep 8 loss 2.0\n"
OF_FOUR = "using world size: 4, data-parallel size: 4\n"
ENDED = torchruns_account(0, 1, -6, size=4)


def timeouts(*ranks, **work):
    return "".join(timeout(rank, **work) for rank in ranks)


def heard(rank, enqueued):
    return (
        f"[rank{rank}]:[E305 03:04:06.000000000 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID "
        f"0(default_pg) Rank {rank}] Received a dump signal due to a collective timeout from  rank "
        f"1 and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {enqueued}.This is most likely caused by incorrect usages\n"
    )


def in_pairs(size_of):
    """Two groups of two, as with tensor parallelism."""
    return "".join(
        timeout(rank, size=size_of(rank), seat=rank % 2, group=str(1 + rank // 2))
        for rank in range(4)
    )


NO_ID = (
    "torch.distributed.DistBackendError: [2] is setting up NCCL communicator and retrieving "
    "ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: "
    "wait timeout after 600000ms"
)
# The log; and the cause, words of the answer, and the rank at fault if the log shows one.
CASES = {
    "another size": (
        timeouts(0, 1, 3) + timeout(2, size=1) + ENDED,
        ("hang_mismatch", "rank 2 in ALLREDUCE of size 1, but ranks 0-1, 3", 2),
    ),
    "another operation": (
        timeout(0, operation="BROADCAST") + timeouts(1, 2, 3),
        ("hang_mismatch", "rank 0 in BROADCAST", 0),
    ),
    "one against one": (timeout(0, size=1) + timeout(1), ("hang_mismatch", "different", None)),
    "later calls that were queued too": (
        OF_FOUR + timeouts(0, 1, 2, 3) + timeout(0, number=8, size=1),
        ("hang_transport", "All 4 ranks", ...),
    ),
    "all of the log's ranks": (
        timeouts(0, 1, 2, 3) + ENDED,
        ("collective_timeout", "If it has no more, check the network between the ranks", ...),
    ),
    "a rank without a timeout": (
        STEPS + timeouts(0, 1, 3) + ENDED,
        ("collective_timeout", "Rank 2 did not reach ALLREDUCE number 7", 2),
    ),
    "a rank that says how far it came": (
        timeout(1) + heard(0, 6),
        ("collective_timeout", "Rank 0 did not reach", 0),
    ),
    "a rank that had come as far": (
        STEPS + timeouts(1, 2, 3) + heard(0, 7) + ENDED,
        ("collective_timeout", "Ranks 1-3 waited", ...),
    ),
    "sizes that may differ": (
        "".join(timeout(rank, operation="ALLTOALL_BASE", size=rank) for rank in range(3)),
        ("collective_timeout", "same collective", ...),
    ),
    "a pipeline's sends and receives": (
        timeout(0, operation="SEND") + timeout(1, operation="RECV"),
        ("collective_timeout", "waited", ...),
    ),
    "sizes that differ between groups": (
        in_pairs(lambda rank: rank // 2),
        ("collective_timeout", "in several process groups", ...),
    ),
    "sizes that differ within one": (
        in_pairs(lambda rank: 9 if rank == 3 else 5),
        ("hang_mismatch", "rank 3 in ALLREDUCE of size 9", None),
    ),
    "the id that rank 0 never sent": (
        traceback(NO_ID, IN_A_COLLECTIVE, "[rank2]: "),
        ("collective_timeout", "Rank 0 did not reach the first collective", 0),
    ),
    "the same within a smaller group": (
        traceback(NO_ID, IN_A_COLLECTIVE, "[rank6]: "),
        ("collective_timeout", "Rank 6 timed out: it waited", ...),
    ),
    "gloo's monitored barrier": (
        traceback("RuntimeError: [Rank 0]: Ranks 3 failed to pass monitoredBarrier in 900 ms"),
        ("collective_timeout", "Rank 3 did not reach", 3),
    ),
    "Horovod's stall": (
        "[1,0]<stderr>:Missing ranks:\n[1,0]<stderr>:5: [allreduce.grad]\n",
        ("collective_timeout", "Rank 5 did not reach", 5),
    ),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_comparison(tmp_path, text, expected):
    cause, words, rank = expected
    report = explain(tmp_path, text)
    assert report.root_cause.cause == cause
    assert words in answer(report)
    if rank is ...:
        assert "did not reach" not in answer(report)
    else:
        assert report.root_cause.rank == rank


@pytest.mark.slow
def test_no_rank_is_missing_from_a_log_that_was_cut(tmp_path):
    text = STEPS + timeouts(0, 1, 2, 3) + ENDED
    for cut in range(0, len(text), 11):
        for piece in (OF_FOUR + text[:cut], text[cut:]):
            if report := explain(tmp_path, piece):
                assert "did not reach" not in answer(report), piece
                assert report.root_cause.cause != "hang_mismatch", piece
