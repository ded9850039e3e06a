"""When a job is profiled, over runs too long to wait for."""

import random

from rankwatch.model.evidence import JobEvidence, Member, Node
from rankwatch.model.job_events import FoundSlow, PaceSampled
from rankwatch.model.pace import Interval, RankTime, lowest, unevenness
from rankwatch.model.process import SECOND, Process, ProcessKey
from rankwatch.tracking.pace import Paces
from rankwatch.tracking.requests import AnnounceRecovery, ReviewProfile

KEYS = {rank: ProcessKey(100 + rank, 1) for rank in range(8)}


class Run:
    """Each rank's waiting is drawn as its samples would be."""

    def __init__(self):
        node = Node("node", "boot", "libbpf", ProcessKey(1, 1), 1, 0, 0)
        members = {
            key: Member(Process(key, 0, "python", "python"), "rank") for key in KEYS.values()
        }
        self.job, self.paces = JobEvidence("job", node, 0, "torchrun", 0, members), Paces()
        self.chance, self.seconds, self.profiled = random.Random(19), 0, 0

    def go_on(self, seconds, usual=0.5, **waits):
        """Returns the first request to review or to announce, if one comes."""
        for _ in range(seconds // 4):
            rounds = 100 if self.paces.profile_of("job") else 32
            self.profiled += 4 * (rounds == 100)
            shares = {rank: waits.get(f"rank_{rank}", usual) for rank in KEYS}
            ranks = {
                rank: RankTime(sum(self.chance.random() < share for _ in range(rounds)) / rounds, 0)
                for rank, share in shares.items()
            }
            start, self.seconds = self.seconds, self.seconds + 4
            interval = Interval(start * SECOND, self.seconds * SECOND, rounds, ranks, 0)
            if asked := self.paces.record(PaceSampled(self.job, KEYS, interval)):
                return asked[0]
        return None


def test_a_healthy_day_takes_bounded_room_and_profiling():
    run = Run()
    while run.seconds < 4 * 3600:
        run.go_on(600)
    history = run.job.pace.history
    assert (len(history), history[0].start, history[-1].end) == (48, 0, run.seconds * SECOND)
    assert max(each.end - each.start for each in history) < run.seconds * SECOND / 8
    assert run.profiled <= 64 + run.seconds / 15


def test_late_slowdown_is_dated_reviewed_once_and_clears():
    run = Run()
    while run.seconds < 1200:
        run.go_on(40, usual=0.05)
    began = run.seconds
    review = run.go_on(60, usual=0.25, rank_5=0.05)
    assert isinstance(review, ReviewProfile) and review.profile.ranks == [5]
    assert abs(review.profile.since / SECOND - began) <= 8
    run.paces.record(FoundSlow(run.job, review.profile))
    assert run.go_on(240, usual=0.25, rank_5=0.05) is None
    assert isinstance(run.go_on(60, usual=0.05), AnnounceRecovery)


def test_slow_ranks_are_those_below_the_widest_gap_of_the_lower_half():
    assert lowest({0: 0.4, 1: 0.05, 2: 0.42, 3: 0.02}) == [3, 1]
    assert lowest({0: 0.4, 1: 0.38, 2: 0.9, 3: 0.02}) == [3]
    assert lowest({0: 0.4}) == []


def test_ranks_that_spin_at_the_same_moments_are_not_uneven():
    ranks = dict.fromkeys(range(4), RankTime(0.5, 0.5 * 0.85))
    assert abs(unevenness(Interval(0, SECOND, 100, ranks, 0.5 * 0.85**4))) < 1e-9
    assert unevenness(Interval(0, SECOND, 100, dict.fromkeys(range(4), RankTime(0.5, 0)), 0)) == 0
