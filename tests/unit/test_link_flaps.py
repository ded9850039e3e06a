"""InfiniBand links that went down during a job, from their counters to the answer."""

import pytest

from rankwatch.diagnosis import diagnose
from rankwatch.diagnosis.known_errors import BY_REASON
from rankwatch.diagnosis.known_errors.network import nccl_error
from rankwatch.diagnosis.rules.link_flaps import add_link_flaps
from rankwatch.model.evidence import LinkHistory
from rankwatch.model.heartbeats import Silence
from rankwatch.model.job_events import LinkDownsRead
from rankwatch.model.process import SECOND
from rankwatch.model.report import LinkFlap
from rankwatch.model.stalls import Stall
from rankwatch.model.text import timestamp
from rankwatch.tracking.job_facts import record_job_event
from support.endings import FAILURE, job_that_raised

NO_ANSWER = nccl_error(BY_REASON["network.ib_no_answer"].example)


def with_counts(job, counts):
    """`counts` has the counter of mlx5_0/1 by the second at which it was read."""
    for seconds, count in counts.items():
        record_job_event(LinkDownsRead(job, seconds * SECOND, {"mlx5_0/1": count}))
    return job


def test_only_rises_of_the_counter_are_flaps():
    job = with_counts(job_that_raised("KeyError"), {0: 3, 10: 5, 20: 0, 30: 1, 40: 1})
    assert diagnose(job).job.link_flaps == [LinkFlap("gpu1", "mlx5_0/1", 3, timestamp(30 * SECOND))]


@pytest.mark.parametrize(
    ("error", "counts", "said"),
    [
        (NO_ANSWER, {0: 3, 50: 4}, ["The link mlx5_0/1 went down during the job, 50 s earlier."]),
        (NO_ANSWER, {0: 3, 50: 3}, []),  # before the job
        (NO_ANSWER, {0: 3, 50: 0}, []),  # the counter was reset
        (NO_ANSWER, {0: 3, 200: 4}, []),  # after the failure
        ("KeyError: 'a'", {0: 3, 50: 4}, []),
    ],
)
def test_link_that_flapped_before_a_failure(error, counts, said):
    root = diagnose(with_counts(job_that_raised(error), counts)).root_cause
    assert [each for each in root.basis if "mlx5_0/1" in each] == said
    assert any("mlx5_0/1" in each for each in root.advice) == bool(said)


def test_flap_that_the_job_long_outlived_is_no_advice():
    root = diagnose(with_counts(job_that_raised(NO_ANSWER), {-9000: 3, -7100: 4})).root_cause
    assert root.basis[-1] == "The link mlx5_0/1 went down during the job, 2.0 h earlier."
    assert not any("mlx5_0/1" in each for each in root.advice)


@pytest.mark.parametrize(("cause", "told"), [("hang_transport", True), ("hang_mismatch", False)])
def test_link_that_flapped_before_a_stall(cause, told):
    job, stall = job_that_raised("KeyError"), Stall("", cause=cause)
    job.silences[0] = Silence(FAILURE, FAILURE, 0, starting=False)
    job.link_histories["mlx5_0/1"] = LinkHistory(1, 1, [FAILURE + SECOND])
    add_link_flaps(job, None, stall)
    assert (
        stall.basis
        == ["The link mlx5_0/1 went down during the job, at about the same time."] * told
    )
