"""What the tracker records, and asks for, when the daemon tells it about a job."""

import signal
from itertools import pairwise

import pytest

from rankwatch.model import events, job_events
from rankwatch.model.evidence import Node, WatcherKilled
from rankwatch.model.heartbeats import Call, Communicator, Heartbeat, Network, RankView
from rankwatch.model.history import CgroupSample
from rankwatch.model.last_moments import Progress
from rankwatch.model.lookup import PastDeath
from rankwatch.model.memory import MemoryHolders, Neighbour
from rankwatch.model.process import (
    CLOCK_TICK,
    SECOND,
    NativeCode,
    Process,
    ProcessExit,
    ProcessKey,
    Signal,
    Trap,
)
from rankwatch.model.report import LeftFile, Placement
from rankwatch.model.settings import Settings
from rankwatch.model.streams import StreamLine, Transcript, Writer
from rankwatch.tracking import requests
from rankwatch.tracking.abandoned import AbandonedJobFacts, close_abandoned
from rankwatch.tracking.memory_warning import MemoryLimit
from rankwatch.tracking.tracker import MAX_LATER_JOBS, Tracker

ALICE, BOB = 1000, 1001
GIB = 1 << 30


def process(pid, uid=ALICE):
    return Process(ProcessKey(pid, 0), uid, "python", "python", pid, 1, pid)


LAUNCHER, RANKS = process(10), [process(20), process(21)]
FIRST, SECOND_RANK = (rank.key for rank in RANKS)


class Watched:
    """A tracker with one torchrun job of two ranks. The stall threshold is 20 s."""

    def __init__(self, **settings):
        node = Node("node", "boot", "libbpf", ProcessKey(1, 0), 1, 0, 0)
        self.tracker = Tracker(node, settings=Settings(**settings))
        for number, rank in enumerate(RANKS):
            variables = {"RANK": str(number), "WORLD_SIZE": "2", "TORCHELASTIC_RESTART_COUNT": "0"}
            self.apply(events.Executed(rank, [LAUNCHER], ["python", "train.py"], variables))
        (self.job,) = self.tracker.jobs.values()

    def apply(self, *given):
        return [request for event in given for request in self.tracker.apply(event)]

    def collective_at(self, second):
        used = Communicator("nccl", 1, None, 0, 2, 1, 0, second * SECOND, Call(1, "all_reduce", 8))
        self.apply(*(events.Beat(rank.key, Heartbeat([used])) for rank in RANKS))

    def activity(self, second, **fields):
        return job_events.ActivityRead(self.job, second * SECOND, **fields)

    def tick(self, second, **fields):
        return self.apply(self.activity(second, may_examine=True, **fields))

    def answer(self, request, second, network=None, **view):
        views = {rank.key: RankView(**view) for rank in RANKS}
        activity = self.activity(second)
        return self.apply(
            job_events.RanksExamined(self.job, request.silence, views, network, activity)
        )

    def examinations(self, seconds, is_held_up=False):
        """When the ranks are examined, and whether in depth, with a tick each second."""
        found = {}
        for second in seconds:
            for request in self.tick(second):
                found[second] = request.in_depth
                if self.answer(request, second):
                    self.apply(job_events.StallReviewed(self.job, None, is_held_up))
        return found


@pytest.fixture
def watched():
    watched = Watched()
    watched.collective_at(100)
    return watched


def kinds(asked):
    return [type(request) for request in asked]


@pytest.mark.parametrize(
    ("kind", "field", "value", "asked"),
    [
        (job_events.LeftoversFound, "left_files", [LeftFile("/dev/shm/a", 1)], 1),
        (job_events.EarlierDeathsFound, "earlier_deaths", [PastDeath("segfault", 5.0)], 1),
        (job_events.SharedMemorySeen, "shared_memory_device", 23, 0),
        (job_events.Announced, "announced", "a1 segfault", 0),
        (job_events.StallAnnounced, "announced_stall", "then hang_blocked [1]", 0),
        (job_events.Saved, "saved_at", 77, 0),
    ],
)
def test_event_changes_its_field_and_nothing_else(watched, kind, field, value, asked):
    expected = watched.job.replace(**{field: value}).to_dict()
    assert kinds(watched.apply(kind(watched.job, value))) == [requests.SaveDetails] * asked
    assert watched.job.to_dict() == expected


def test_earlier_deaths_that_are_known_cause_no_save(watched):
    found = job_events.EarlierDeathsFound(watched.job, [PastDeath("segfault", 5.0)])
    assert kinds(watched.apply(found, found)) == [requests.SaveDetails]


def test_shared_memory_that_was_full_stays_so(watched):
    watched.apply(*(job_events.SharedMemorySeen(watched.job, 23, full) for full in (True, False)))
    assert watched.job.shared_memory_was_full


def test_user_name_is_saved_when_it_replaces_the_number(watched):
    assert watched.apply(job_events.UserNamed(watched.job, BOB, str(BOB))) == []
    asked = watched.apply(job_events.UserNamed(watched.job, BOB, "bob"))
    assert (kinds(asked), watched.job.user_name(BOB)) == ([requests.SaveDetails], "bob")


def test_watcher_that_leaves_saves_its_jobs(watched):
    assert kinds(watched.apply(job_events.WatcherLeft(watched.job))) == [requests.SaveDetails]
    assert watched.job.watcher_left


def test_fault_is_named_although_the_job_was_forgotten_meanwhile(watched):
    crash = Signal(SECOND, int(signal.SIGSEGV), "fault", False, trap=Trap(1, "read", None, None))
    asked = watched.apply(
        events.Signalled(FIRST, crash),
        *(events.Exited(who.key, ProcessExit(SECOND, 11)) for who in (*RANKS, LAUNCHER)),
    )
    (request,) = (request for request in asked if isinstance(request, requests.NameFaults))
    watched.tracker.advance(60 * SECOND)
    assert not watched.tracker.jobs
    named = job_events.FaultNamed(request.job, crash.trap, NativeCode(symbol="crc32"))
    assert kinds(watched.apply(named)) == [requests.SaveDetails]
    assert watched.job.members[FIRST].signals[0].trap.code.symbol == "crc32"


def test_placement_is_kept_when_a_second_attempt_comes_too_late(watched):
    job, moved = watched.job, Placement(True, None, "/job/rank-0")
    first, second = job.current_ranks
    watched.apply(
        job_events.Placed(job, first, moved),
        job_events.Placed(job, first, None),
        job_events.Placed(job, second, None),
    )
    assert job.record_of(first).placement == moved
    assert job.record_of(second).placement == Placement(False, "it ended before it could be moved")


@pytest.mark.parametrize("after_kill", [False, True])
def test_memory_holders_exclude_the_job_and_are_named_after_a_kill(watched, after_kill):
    job, other = watched.job, Neighbour(process(99, BOB), GIB, "/")
    holders = MemoryHolders(SECOND, [Neighbour(RANKS[0], GIB, "/"), other], [])
    asked = watched.apply(job_events.MemoryHoldersFound(job, holders, after_kill))
    assert job.censuses[0].neighbours == [other]
    assert asked == [requests.NameUser(job, BOB), requests.SaveDetails(job)] * after_kill


def test_followed_progress_goes_to_the_first_living_rank(watched):
    job, progress = watched.job, Progress(time=SECOND, step=7, total=9)
    watched.apply(
        events.Exited(FIRST, ProcessExit(SECOND, 0)), job_events.OutputFollowed(job, 5, progress)
    )
    assert (job.written_at, [rank.progress for rank in job.current_ranks]) == (5, [None, progress])


def test_lines_that_were_read_go_to_the_rank_of_their_label(watched):
    job, file = watched.job, (1, 1)
    transcript = Transcript(0, file, [StreamLine(SECOND, 1, "bad batch")])
    writers = [Writer(rank.key, file, file, [(0, 0)]) for rank in RANKS]
    assert watched.apply(job_events.OutputRead(job, [transcript], writers)) == [requests.Save(job)]
    assert [rank.output.lines for rank in job.current_ranks] == [[], ["bad batch"]]


def test_clock_step_moves_the_node_and_its_running_jobs(watched):
    job, step = watched.job, 3600 * SECOND
    assert watched.apply(events.ClockStepped(step, step)) == [requests.Save(job)]
    assert (job.node.boot_time, job.node.clock_offset, job.started) == (step, step, step)


@pytest.mark.parametrize("enabled", [True, False])
def test_steady_growth_is_warned_of_once(enabled):
    watched = Watched(memory_warnings=enabled)
    history = [CgroupSample(at * SECOND, at << 20, at << 20, 0, 0, 0.0, 0) for at in range(900)]
    limits = [MemoryLimit("/job", GIB, history)]
    asked = [watched.tracker.check_memory(watched.job, limits) for _ in range(2)]
    assert [[request.warning for request in part] for part in asked] == [watched.job.warnings, []]
    assert len(watched.job.warnings) == enabled


def test_ranks_are_examined_from_half_the_threshold_and_in_depth_from_the_threshold(watched):
    assert watched.examinations(range(100, 131)) == {110: False, 120: True, 130: True}


def test_idle_job_is_examined_in_depth_ever_more_seldom_and_a_stalled_one_each_time(watched):
    found = watched.examinations(range(100, 1000))
    deep = [second for second, in_depth in found.items() if in_depth]
    late = [end - start - (10 << turn) for turn, (start, end) in enumerate(pairwise(deep))]
    assert len(late) == 6 and all(0 <= seconds < 30 for seconds in late)
    stalled = Watched()
    stalled.collective_at(100)
    assert stalled.examinations(range(100, 1000), is_held_up=True) == {
        second: second >= 120 for second in found
    }


def test_rank_that_begins_to_work_brings_the_next_examination_in_depth_forward(watched):
    watched.examinations(range(100, 500))
    (request,) = watched.tick(600)
    watched.answer(request, 600, progressing=True)
    assert (request.in_depth, watched.tick(630)[0].in_depth) == (False, True)


def test_examinations_do_not_overlap_and_go_on_after_one_has_failed(watched):
    (request,) = watched.tick(120)
    assert watched.tick(200) == []
    watched.apply(job_events.ExaminationFailed(watched.job, request.silence))
    assert watched.apply(watched.activity(201)) == []  # an answer starts none
    assert kinds(watched.tick(201)) == [requests.ExamineRanks]


def test_stall_is_recorded_and_reviewed_again_when_it_clears(watched):
    job, network = watched.job, Network(unanswered=["10.0.0.2"])
    (request,) = watched.tick(120)
    assert watched.answer(request, 121, network, still=True) == [requests.ReviewStall(job)]
    silence = job.silences[0]
    assert (silence.since, silence.until, silence.network) == (100 * SECOND, 120 * SECOND, network)
    assert silence.views[FIRST] == RankView(job.members[FIRST].heartbeat, still=True)
    assert watched.apply(job_events.StallReviewed(job, [21], True)) == [requests.SaveDetails(job)]
    assert silence.stalled_by == [21]
    watched.collective_at(122)
    assert (watched.tick(123), job.silences) == ([requests.ReviewStall(job)], {})


def test_examination_counts_for_nothing_if_the_job_went_on_meanwhile(watched):
    (request,) = watched.tick(120)
    watched.collective_at(121)
    assert (watched.answer(request, 122), watched.job.silences) == ([], {})


def test_without_probes_a_rank_that_uses_no_cpu_makes_the_job_silent():
    watched = Watched()
    for second in range(100, 150):
        assert watched.tick(second, main_cpu={FIRST: second, SECOND_RANK: second}) == []
    (request,) = watched.tick(159, main_cpu={FIRST: 159, SECOND_RANK: 149})
    assert request.silence.since == 149 * SECOND


@pytest.mark.parametrize(("seconds", "with_stacks"), [(0.1, False), (5, True)])
def test_failure_before_any_stall_freezes_the_silence_once(watched, seconds, with_stacks):
    job = watched.job
    assert watched.apply(events.CollectiveFailed(FIRST)) == [requests.ReadLastHeartbeats(job)]
    began = job_events.FailureBegan(job, int((100 + seconds) * SECOND))
    asked = watched.apply(began, began)
    silence = job.silences[0]
    assert asked == [requests.ExamineFailingRanks(job, silence, with_stacks)]
    assert watched.tick(130) == []

    examined = job_events.FailingRanksExamined(job, silence, {FIRST: RankView(still=True)})
    assert watched.apply(examined) == []
    assert watched.apply(examined.replace(views={}, is_complete=True)) == [
        requests.ReviewStall(job)
    ]
    assert silence.views[FIRST].still
    assert silence.views[SECOND_RANK].heartbeat == job.members[SECOND_RANK].heartbeat


def abandoned(**node):
    watched = Watched()
    watched.apply(events.Forked(process(30), FIRST), job_events.Saved(watched.job, 1000 * SECOND))
    return watched.job.replace(node=watched.job.node.replace(**node))


def test_job_that_died_with_its_watcher_is_closed_in_a_copy():
    job = abandoned(lease=1)
    before = job.to_dict()
    closed = close_abandoned(job, AbandonedJobFacts(oom_kills=2))
    assert job.to_dict() == before
    assert (closed.ended, closed.watcher_killed) == (True, WatcherKilled(2))
    assert {key.pid: member.exit for key, member in closed.members.items()} == dict.fromkeys(
        [10, 20, 21], ProcessExit(None, None)
    )


def test_job_with_a_living_rank_stays_open():
    closed = close_abandoned(abandoned(lease=1), AbandonedJobFacts(living=[FIRST]))
    assert (closed.ended, closed.watcher_killed) == (False, None)
    assert [rank.key for rank in closed.living_ranks] == [FIRST]


@pytest.mark.parametrize(
    ("is_service", "boot", "is_blamed"),
    [(False, 1100, True), (False, 9000, False), (True, 9000, True)],
)
def test_restart_counts_only_if_the_job_was_watched_until_then(is_service, boot, is_blamed):
    facts = AbandonedJobFacts(next_boot=boot * SECOND)
    closed = close_abandoned(abandoned(is_service=is_service), facts)
    assert closed.next_boot == (boot * SECOND if is_blamed else None)


def test_exit_that_run_saw_shows_that_the_job_outlived_its_engine():
    end = ProcessExit(SECOND, 0)
    closed = close_abandoned(abandoned(lease=1), AbandonedJobFacts(command_exits={10: end}))
    assert (closed.launcher_member.exit, closed.watcher_left, closed.watcher_killed) == (
        end,
        True,
        None,
    )


def test_ranks_that_run_again_are_not_examined_as_part_of_the_old_silence():
    """Without probes. Where they stand next would be announced, and remembered as a usual pause."""
    watched = Watched()

    def tick(second, cpu):
        return watched.tick(second, main_cpu=dict.fromkeys([FIRST, SECOND_RANK], cpu))

    tick(100, cpu=1)
    (request,) = tick(130, cpu=1)
    moved = watched.activity(131, main_cpu=dict.fromkeys([FIRST, SECOND_RANK], 2))
    views = {FIRST: RankView(still=True)}
    assert not watched.apply(
        job_events.RanksExamined(watched.job, request.silence, views, None, moved)
    )
    assert not request.silence.views
    tick(134, cpu=2)
    assert not watched.job.silences


@pytest.mark.parametrize("loss_comes_first", [True, False])
def test_worker_that_seems_to_outlive_its_rank_is_checked_after_a_loss(loss_comes_first):
    watched, worker = Watched(), process(30)
    watched.apply(events.Forked(parent=FIRST, process=worker))
    asked = watched.tracker.note_losses(SECOND) if loss_comes_first else []
    assert not asked
    asked = watched.apply(events.Exited(FIRST, ProcessExit(2 * SECOND, 1 << 8)))
    if not loss_comes_first:
        asked = watched.tracker.note_losses(3 * SECOND)
    assert requests.Watch(worker.key, descendants=True) in asked


@pytest.mark.parametrize(
    ("apart", "uids", "kept"),
    [(1, [ALICE], MAX_LATER_JOBS), (0, [ALICE], 60), (1, [ALICE, BOB], 60)],
    ids=["restarts", "side by side", "of two users"],
)
def test_ended_jobs_are_let_go_early_only_in_a_loop_of_restarts(apart, uids, kept):
    tracker = Tracker(Node("node", "boot", "libbpf", ProcessKey(1, 0), 1, 0, 0))
    variables = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RESTART_COUNT": "0"}
    for number in range(60):
        start, uid = 1 + apart * number, uids[number % len(uids)]
        launcher, rank = (
            Process(ProcessKey(pid, start), uid, "python", "python", pid, 1, pid)
            for pid in (100 + 2 * number, 101 + 2 * number)
        )
        tracker.apply(events.Executed(rank, [launcher], ["python", "train.py"], variables))
        for each in (rank, launcher):
            tracker.apply(events.Exited(each.key, ProcessExit(start * CLOCK_TICK + 1, 1 << 8)))
    assert [job.ended for job in tracker.jobs.values()] == [True] * kept
