"""Histories on the scale of real jobs, which a test cannot wait for: hours and weeks."""

import random
from itertools import pairwise

import pytest

from rankwatch.diagnosis.memory.growth import Point, find_growth
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.history import CgroupSample, excerpt, extend
from rankwatch.model.process import SECOND
from rankwatch.sources.node import this_node
from rankwatch.tracking.memory_warning import MemoryLimit, sampling_interval, warn

GIB = 1 << 30
LIMIT = 60 * GIB
HOUR = 3600


def sampled(gibibytes_at, seconds, step=2.0, noise=0.0):
    """Yields the history after each sample."""
    jitter, history = random.Random(1), []
    for index in range(int(seconds / step) + 1):
        held = int((gibibytes_at(index * step) + jitter.uniform(0, noise)) * GIB)
        extend(history, CgroupSample(int(index * step * SECOND) + 1, held, LIMIT, 0, 0, 0, 0))
        yield history


def growth_of(*arguments, **options):
    *_, history = sampled(*arguments, **options)
    return find_growth([Point(each.time, each.held) for each in history])


def first_warning(*arguments, **options):
    job = JobEvidence("job", this_node(None), 0, "torchrun", 0)
    for history in sampled(*arguments, **options):
        if warning := warn(job, [MemoryLimit("/job", LIMIT, history)], horizon=1800):
            return history[-1].time / SECOND, warning
    return None


def started(time, size=20):
    return size * min(time / 90, 1)


@pytest.mark.parametrize(
    ("seconds", "step"),
    [(HOUR, 0.1), pytest.param(3 * 7 * 24 * HOUR, 2, marks=pytest.mark.full)],
)
def test_history_is_bounded_coarse_for_the_run_and_fine_for_its_last_minute(seconds, step):
    longest = 0
    for history in sampled(lambda _: 1, seconds, step):
        longest = max(longest, len(history))
    assert longest < 600
    for kept, widest_recent in ((history, 2.1), (excerpt(history, 64), 4.1)):
        times = [each.time / SECOND for each in kept]
        gaps = list(pairwise(times))
        assert (round(times[0]), round(times[-1])) == (0, seconds)
        assert max(later - earlier for earlier, later in gaps) < seconds / 15
        assert (
            max(later - earlier for earlier, later in gaps if earlier > seconds - 55)
            <= widest_recent
        )


@pytest.mark.parametrize("noise", [0, 1.5])
def test_spike_after_hours(noise):
    growth = growth_of(
        lambda time: started(time) + 2 * max(time - 3 * HOUR, 0), 3 * HOUR + 12, noise=noise
    )
    assert 22 * GIB < growth.size < 26 * GIB
    assert (growth.seconds <= 16, growth.flat_seconds > 2.5 * HOUR) == (True, True)


def test_spike_is_found_although_earlier_ones_passed():
    growth = growth_of(lambda time: started(time) + 2 * max(time % 600 - 585, 0), 2398)
    assert growth.flat_seconds > 2000


@pytest.mark.parametrize(
    "leak", [lambda time: time / 100, lambda time: time // 400 * 4], ids=["smooth", "by epoch"]
)
@pytest.mark.parametrize("noise", [0, 1.5])
def test_leak_is_no_spike(leak, noise):
    growth = growth_of(lambda time: started(time) + leak(time), 4002, noise=noise)
    assert growth.flat_seconds is None
    assert growth.size / growth.seconds == pytest.approx(GIB / 100, rel=0.2)


def test_spike_is_found_although_the_node_then_thrashed():
    *_, history = sampled(lambda time: started(time) + 2 * min(max(time - 120, 0), 16), 220)
    growth = find_growth([Point(each.time, each.held) for each in history], full_since=137 * SECOND)
    assert (growth.size, growth.seconds, growth.stalled_seconds) == (32 * GIB, 16, 84)


def test_settled_size_has_no_growth():
    assert growth_of(started, HOUR, noise=0.5) is None


@pytest.mark.parametrize("noise", [0, 0.5])
def test_leak_is_warned_of_minutes_ahead_with_the_time_left(noise):
    time, warning = first_warning(lambda time: started(time) + time / 100, 4000, noise=noise)
    assert 600 < 4000 - time < 1900
    assert warning.seconds_left == pytest.approx(4000 - time, rel=0.15)
    assert "the 60.0 GiB memory limit of cgroup /job in about" in warning.summary


@pytest.mark.parametrize(
    "shape",
    [
        lambda time: started(time, 55),
        lambda time: 55 * (1 - 0.5 ** (time / 60)),
        lambda time: started(time, 57) if time > 90 else 57 * (time > 5),
        lambda time: started(time) + time / 10_000,
    ],
    ids=["ramp", "levelling off", "nearly full but level", "a leak that has days to go"],
)
def test_no_warning(shape):
    assert first_warning(shape, 2 * HOUR, noise=0.2) is None


def test_sampling_speeds_up_as_headroom_shrinks():
    def interval(shape):
        *_, history = sampled(shape, 100)
        return sampling_interval([MemoryLimit("/job", LIMIT, history)], relaxed=2)

    shapes = [lambda _: 20, lambda _: 50, lambda _: 57, lambda time: 0.59 * time]
    assert [interval(shape) for shape in shapes] == [2, 1, 0.5, 0.1]
