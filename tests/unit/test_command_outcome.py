"""The one report on a command that has run many jobs."""

from rankwatch.diagnosis import diagnose
from rankwatch.model import events
from rankwatch.model.evidence import Node
from rankwatch.model.process import CLOCK_TICK, SECOND, Process, ProcessExit, ProcessKey
from rankwatch.model.text import shifted
from rankwatch.query.commands import MAX_FAILURES, Outcome
from rankwatch.render.answer import render_answer
from rankwatch.tracking.tracker import KEPT_OF_A_COMMAND, Tracker

SHELL = Process(ProcessKey(10, 0), 1000, "sh", "sh", 10, 1, 10)
VARIABLES = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RESTART_COUNT": "0"}


def play(runs, script_status=1):
    """The outcome of a script that starts a launcher for each (program, exit code) in turn."""
    tracker, outcome = Tracker(Node("node", "boot", "libbpf", ProcessKey(1, 0), 1, 0, 0)), Outcome()
    tracker.begin_command(SHELL, ProcessKey(9, 0), ["sh", "loop.sh"])
    for number, (program, code) in enumerate(runs, 1):
        now = 10 * number * SECOND
        launcher, rank = (
            Process(ProcessKey(pid, now // CLOCK_TICK), 1000, "python", "python", pid, 1, pid)
            for pid in (100 * number, 100 * number + 1)
        )
        tracker.apply(events.Executed(launcher, [SHELL], ["python", "torchrun", program], {}))
        tracker.apply(events.Executed(rank, [launcher, SHELL], ["python", program], VARIABLES))
        for later, process in enumerate((rank, launcher), 1):
            tracker.apply(events.Exited(process.key, ProcessExit(now + later * SECOND, code << 8)))
        tracker.advance(now + 9 * SECOND)
        for job in tracker.take_old_jobs(SHELL.key):
            outcome.add(diagnose(job))
        assert len(tracker.jobs_of_command(SHELL.key)) <= KEPT_OF_A_COMMAND + 1
    tracker.apply(events.Exited(SHELL.key, ProcessExit(now + 9 * SECOND, script_status << 8)))
    tracker.finish_command(SHELL.key)
    for job in tracker.jobs_of_command(SHELL.key):
        outcome.add(diagnose(job))
    return outcome.report()


def pid_of_run(number):
    return 100 * number + 1


def test_long_loop_lists_its_first_and_last_failures_and_counts_the_rest():
    report = play([("train.py", 3)] * 211)
    past = report.job.past_failures
    assert report.root_cause.pid == pid_of_run(211)
    assert (past[0].pid, past[-1].pid) == (pid_of_run(1), pid_of_run(210))
    assert len(past) <= MAX_FAILURES
    assert "Last of 209 more" in render_answer(report)


def test_restart_within_the_clock_tick_of_the_failure_counts():
    first = play([("train.py", 3)])
    start = shifted(first.root_cause.time, -CLOCK_TICK // 2)  # as the kernel rounds it down
    again = first.job.replace(id="again", started=start, state="completed")
    outcome = Outcome()
    outcome.add(first)
    outcome.add(first.replace(job=again, root_cause=None))
    report = outcome.report()
    assert (report.job.id, len(report.job.past_failures)) == ("again", 1)


def test_loop_that_ends_well_has_recovered():
    report = play([("train.py", 3)] * 11 + [("train.py", 0)], script_status=0)
    assert (report.root_cause, len(report.job.past_failures)) == (None, 11)


def test_early_failure_stands_however_many_other_jobs_recover_after_it():
    runs = [("a.py", 3), ("a.py", 3), ("a.py", 4)] + [("b.py", 3), ("b.py", 0)] * 113
    report = play(runs)
    assert (report.root_cause.pid, report.root_cause.exit.code) == (pid_of_run(3), 4)
    assert [(each.pid, each.left_out) for each in report.job.past_failures] == [
        (pid_of_run(1), 0),
        (pid_of_run(2), 0),
    ]


def test_scripts_status_is_still_explained_by_a_job_that_was_taken_out():
    report = play([("a.py", 3)] + [("b.py", 0)] * 11)
    assert report.root_cause.pid == pid_of_run(1)
