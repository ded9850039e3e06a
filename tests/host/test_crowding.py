"""Jobs with more threads, processes or output than the probes' tables have room for."""

import os
import signal

import pytest

from support.reports import functions, one_screen, root_cause, subject

pytestmark = pytest.mark.usefixtures("ebpf")

SMALL_TABLE = """
from rankwatch.sources.bpf import map_sizes
sized = map_sizes.entries_for
map_sizes.entries_for = lambda name, *rest: {size} if name == {name!r} else sized(name, *rest)
"""


def start(host, *options):
    job = host.start(*host.toy_job(*options, ranks=1, program="crowded"))
    return job, job.expect("ready")[0]


def report_after_raising(host, job, rank):
    os.kill(rank["pid"], signal.SIGUSR1)
    job.wait()
    return host.ask("why", rank["pid"])


def test_main_thread_has_its_stack_behind_many_others(host):
    host.start_daemon()
    _, rank = start(host, "start_threads", 1000)
    host.kill(rank["pid"])
    root = root_cause(host.ask("why", rank["pid"]), "killed_by_process", rank["pid"])
    assert (functions(root)[-1], root["missing"]) == ("<module>", [])


@pytest.mark.parametrize(
    ("tier", "lines", "depth"),
    [("libbpf", 120, 0), ("libbpf", 2000, 30), ("libbpf", 2000, 200), ("procfs", 400, 0)],
)
def test_traceback_is_kept_through_later_output(host, tier, lines, depth):
    command = host.toy_job("print_at_exit", lines, depth, ranks=1, program="crowded")
    job = host.watch(*command, tier=tier)
    rank = job.ready(1)[0]
    os.kill(rank, signal.SIGUSR1)
    root = root_cause(host.report(job), "python_exception", rank)
    assert "ValueError: the batch is empty" in root["summary"]


def test_many_writers_leave_other_jobs_their_output(host):
    host.start_daemon(altered_by=SMALL_TABLE.format(name="outputs", size=32))
    earlier = start(host, "print_at_exit", 0)
    crowd = start(host, "start_workers", 100)
    later = start(host, "print_at_exit", 0)
    for job, rank in (earlier, later, crowd):
        root = root_cause(report_after_raising(host, job, rank), "python_exception", rank["pid"])
        assert root["output"].count("warming up") == 1
    os.killpg(crowd[1]["pid"], signal.SIGKILL)


def test_many_children_leave_other_jobs_their_share_and_are_said_to_be_missing(host):
    host.start_daemon(altered_by=SMALL_TABLE.format(name="watched", size=96))
    crowd, crowded_rank = start(host, "start_workers", 100)
    _, rank = start(host, "start_workers", 2)
    host.kill(rank["worker"])
    assert subject(host.ask("why", rank["worker"]))["cause"] == "killed_by_process"
    report = report_after_raising(host, crowd, crowded_rank)
    os.killpg(crowded_rank["pid"], signal.SIGKILL)
    os.killpg(rank["pid"], signal.SIGKILL)
    root_cause(report, "python_exception", crowded_rank["pid"])
    assert "the job had too many to watch" in one_screen(host, crowded_rank["pid"])
    assert host.client.status().lost_events == 0
