"""Processors deliver events in any order, and a sick node drops some."""

import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.cli.run.child import Child
from rankwatch.diagnosis import diagnose
from rankwatch.model import events
from rankwatch.model.evidence import JobEvidence, Node
from rankwatch.model.last_moments import Output, Traceback
from rankwatch.model.process import (
    SECOND,
    OomKill,
    Process,
    ProcessExit,
    ProcessKey,
    Signal,
    SignalSender,
)
from rankwatch.render.answer import render_answer
from rankwatch.sources import proc
from rankwatch.sources.existing_processes import as_executed
from rankwatch.tracking.tracker import Tracker

FAILURE, MILLISECOND = 100 * SECOND, SECOND // 1000
PEER_LOST = "Connection closed by peer [127.0.0.1]:4000"


def process(pid, program="python"):
    return Process(ProcessKey(pid, pid), 1000, program, program, pid, 1, pid)


LAUNCHER, STRANGER = process(10), process(99, "bash")
RANKS = [process(20 + number) for number in range(4)]


def starts(number):
    variables = {"RANK": str(number), "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "run"}
    return events.Executed(RANKS[number], [LAUNCHER], ["python", "train.py"], variables)


def signalled(victim, time, number, sender=None):
    origin = "process" if sender else "fault" if number == signal.SIGSEGV else "kernel"
    sent = Signal(time, int(number), origin, False, sender and SignalSender(sender))
    return events.Signalled(victim.key, sent)


def raises(rank, time, kind, message):
    traceback = Traceback(time, kind, message, [], "over", from_the_top=True)
    return events.Wrote(rank.key, Output([f"{kind}: {message}"], traceback))


def exits(who, time, status):
    return events.Exited(who.key, ProcessExit(time, int(status)))


def failure_of(rank, cause, end):
    """Only a rank that raises can take long to exit."""
    if cause == "python_exception":
        return [raises(rank, FAILURE, "ValueError", "bad batch"), exits(rank, end, 1 << 8)]
    number = signal.SIGSEGV if cause == "segfault" else signal.SIGKILL
    sender = STRANGER if cause == "killed_by_process" else None
    marked = [events.OomKilled(rank.key, OomKill(FAILURE, "host"))] * (cause == "oom_host")
    return [signalled(rank, FAILURE, number, sender), *marked, exits(rank, end, number)]


@st.composite
def stories(draw):
    """The culprit, its cause, and each process's events in their own order."""
    culprit = draw(st.sampled_from(RANKS))
    cause = draw(st.sampled_from(["killed_by_process", "oom_host", "python_exception", "segfault"]))
    moments = st.integers(1, 900).map(lambda count: FAILURE + count * MILLISECOND)
    culprit_ends = draw(moments)
    lanes = [failure_of(culprit, cause, culprit_ends)]
    for peer in (each for each in RANKS if each is not culprit):
        if draw(st.booleans()):
            end = draw(moments)
            lost = raises(peer, end - 1000, "RuntimeError", PEER_LOST)
            hung_up = events.Disconnected(peer.key, culprit.key, FAILURE + 1000, True)
            lanes.append([hung_up, lost, exits(peer, end, 1 << 8)])
        else:
            end = culprit_ends + draw(moments) - FAILURE
            lanes.append([signalled(peer, end - 1000, 15, LAUNCHER), exits(peer, end, 15)])
    return culprit, cause, lanes


@st.composite
def interleaved(draw, lanes):
    turns = draw(st.permutations([at for at, lane in enumerate(lanes) for _ in lane]))
    waiting = [iter(lane) for lane in lanes]
    return [next(waiting[at]) for at in turns]


def new_tracker(tier="libbpf"):
    return Tracker(Node("node", "boot", tier, ProcessKey(2, 2), 1, 0, 0))


def jobs_after(arrivals, tier="libbpf"):
    tracker = new_tracker(tier)
    for event in arrivals:
        tracker.apply(event)
    return [job for job in tracker.jobs.values() if not job.tentative]


ENDS = exits(LAUNCHER, FAILURE + 3 * SECOND, 1 << 8)
STARTS = st.permutations([starts(number) for number in range(4)])


@given(STARTS, stories(), st.data())
def test_order_of_arrival_does_not_change_the_verdict(beginning, story, data):
    culprit, cause, lanes = story
    (job,) = jobs_after([*beginning, *data.draw(interleaved([*lanes, [ENDS]]))])
    report = diagnose(job)
    root = report.root_cause
    assert (root.pid, root.cause, report.final) == (culprit.key.pid, cause, True)
    peers = [each for each in report.findings if each.role == "rank" and each.id != root.id]
    assert {each.cause for each in peers} <= {"peer_lost", "launcher_teardown"}
    assert [each.caused_by for each in peers] == [root.id] * 3


def test_rank_that_is_stopped_while_it_obeys_a_signal():
    culprit, peer = RANKS[:2]
    asked = signalled(culprit, FAILURE, signal.SIGTERM, STRANGER)
    asked.signal.handled = True
    then = [FAILURE + count * MILLISECOND for count in range(1, 6)]
    (job,) = jobs_after(
        [
            *map(starts, range(2)),
            asked,
            events.Disconnected(peer.key, culprit.key, then[0], True),
            raises(peer, then[1], "RuntimeError", PEER_LOST),
            exits(peer, then[2], 1 << 8),
            signalled(culprit, then[3], signal.SIGTERM, LAUNCHER),
            exits(culprit, then[4], signal.SIGTERM),
        ]
    )
    root = diagnose(job).root_cause
    assert (root.pid, root.cause) == (culprit.key.pid, "killed_by_process")
    assert root.sender.pid == STRANGER.key.pid


@pytest.mark.parametrize(
    ("gap", "cause"), [(-50, "unknown"), (50, "unknown"), (900, "python_exception")]
)
def test_polling_cannot_order_an_exception_and_a_silent_exit_close_to_it(gap, cause):
    raiser, silent = RANKS[:2]
    happened = [
        raises(raiser, FAILURE, "ZeroDivisionError", "division by zero"),
        exits(silent, FAILURE + gap * MILLISECOND, 1 << 8),
        exits(raiser, FAILURE + SECOND, 1 << 8),
    ]
    (job,) = jobs_after([*map(starts, range(2)), *happened], "procfs")
    root = diagnose(job).root_cause
    assert (root.cause, "ZeroDivisionError" in root.summary) == (cause, True)


def test_peer_elsewhere_is_remembered_although_more_of_them_hang_up_later():
    rank, elsewhere = RANKS[0], ProcessKey(0, 0)
    closings = [FAILURE - 1, FAILURE + 1, FAILURE + 3 * SECOND]
    (job,) = jobs_after(
        [
            starts(0),
            *(events.Disconnected(rank.key, elsewhere, time, True) for time in closings),
            raises(rank, FAILURE, "ConnectionError", "connection closed by peer"),
            exits(rank, FAILURE + 4 * SECOND, 1 << 8),
        ]
    )
    assert diagnose(job).root_cause.cause == "peer_lost"


@given(stories(), st.data())
def test_lost_repeated_and_jumbled_events_still_give_a_sound_report(story, data):
    happened = [*map(starts, range(4)), *(each for lane in story[2] for each in lane), ENDS]
    arrivals = data.draw(st.lists(st.sampled_from(happened), max_size=40))
    for job in jobs_after([*happened[: data.draw(st.integers(0, 4))], *arrivals]):
        report = diagnose(job)
        assert diagnose(JobEvidence.from_dict(job.to_dict())) == report
        assert render_answer(report).replace("\n", "").isprintable()
        causes = {each.id: each.caused_by for each in report.findings}
        for current in causes:
            for _ in causes:
                current = current and causes[current]
            assert current is None, "the findings blame each other in a circle"


def test_command_keeps_its_name_when_polling_sees_its_fork_and_misses_its_exec():
    held = Child(["python", "train.py"])
    seen = as_executed(proc.stat(held.pid), {})
    os.kill(held.pid, signal.SIGKILL)
    os.waitpid(held.pid, 0)
    held.release()
    tracker = new_tracker()
    tracker.begin_command(seen.process, proc.stat(os.getpid()).key, ["python", "train.py"])
    tracker.apply(seen)
    tracker.apply(exits(seen.process, FAILURE, 3 << 8))
    (job,) = tracker.jobs_of_command(seen.process.key)
    assert diagnose(job).root_cause.summary.startswith("train.py (pid")
