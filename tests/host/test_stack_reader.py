"""Our own reader of stacks, compared with what the interpreter itself says."""

import contextlib
import os
import socket
import subprocess
import threading

import pytest

from rankwatch.daemon.collect import stacks
from rankwatch.model.record import to_plain
from rankwatch.sources import proc
from rankwatch.sources.memory.guard import GUARD
from rankwatch.sources.pace.states import ProcessStates
from rankwatch.sources.python import memory_access, py_spy
from rankwatch.sources.python.frames import read_stacks
from support.pythons import conda_python, shared_python
from support.waiting import wait_until

full = pytest.mark.full
BUSY = """
def leaf(): return 1
def left(): return leaf()
def right(): return sum(each for each in (1, 2))
def loop():
    while True:
        left()
        right()
print(flush=True) or loop()
"""
HELD = """
import sys
from rankwatch.cli import main
from rankwatch.cli.run.child import Child
release = Child.release
Child.release = lambda self, *given: print(self.pid, flush=True) or input() or release(self, *given)
sys.exit(main())
"""


def start_deep(host, *python, levels=70):
    ready = host.start(*python, host.jobs / "deep.py", levels).expect("ready")[-1]
    return proc.stat(ready["pid"]).key, ready


def assert_exact(sampled, ready):
    main, *others = sampled.stacks
    assert (to_plain(main.frames), main.is_main, main.complete) == (ready["main"], True, True)
    assert ready["helper"] in [to_plain(each.frames) for each in others if not each.is_main]


@pytest.mark.parametrize(
    "release", ["3.9", "3.10", *(pytest.param(f"3.{n}", marks=full) for n in (11, 12, 13)), "3.14"]
)
@pytest.mark.parametrize("build", ["static", pytest.param("shared", marks=full)])
def test_every_frame_of_every_thread(host, release, build):
    python = [conda_python(release)] if build == "static" else shared_python(release, host.folder)
    key, ready = start_deep(host, *python)
    assert_exact(read_stacks(key), ready)


def test_sampler_of_slow_ranks_seeks_again_a_stack_that_it_once_could_not_read(host, monkeypatch):
    key, ready = start_deep(host, "python")
    with contextlib.closing(ProcessStates(key)) as states:
        with monkeypatch.context() as close_to_a_limit:
            close_to_a_limit.setattr(GUARD, "allows", lambda *_: False)
            assert not states.stacks
        states.begin(8)
        assert to_plain(states.stacks.frames()) == ready["main"]


def test_it_stands_in_for_a_missing_py_spy(host, monkeypatch):
    monkeypatch.setattr(py_spy, "find_py_spy", lambda: None)
    key, ready = start_deep(host, "python")
    assert_exact(stacks.sample_stacks(key), ready)


def test_urgent_sample_does_not_wait_for_py_spy(host, monkeypatch):
    monkeypatch.setattr(py_spy, "find_py_spy", lambda: pytest.fail("py-spy was sought"))
    key, ready = start_deep(host, "python")
    assert_exact(stacks.sample_stacks(key, is_urgent=True), ready)


def test_stack_beyond_the_limit_keeps_its_inner_frames(host):
    key, ready = start_deep(host, "python", levels=600)
    main = read_stacks(key).stacks[0]
    assert (to_plain(main.frames), main.complete) == (ready["main"][:256], False)


def test_unknown_release_and_other_programs_have_no_stack(host):
    assert read_stacks(start_deep(host, conda_python("3.8"))[0]) is None
    assert read_stacks(proc.stat(host.start("sleep", 600).pid).key) is None


@pytest.mark.parametrize("release", [None, "3.10", "3.14"])
def test_stack_that_changes_all_the_time_is_never_a_mixture(host, release):
    job = host.start(conda_python(release) if release else "python", "-c", BUSY)
    job.read_line()
    key = proc.stat(job.pid).key
    samples = list(filter(None, (read_stacks(key) for _ in range(200))))
    seen = {" ".join(frame.function for frame in each.stacks[0].frames[::-1]) for each in samples}
    possible = ("<module> loop left leaf", "<module> loop right <genexpr>")
    assert len(samples) > 150
    assert [each for each in seen if not any(whole.startswith(each) for whole in possible)] == []


def test_ancestor_opens_only_the_memory_of_its_command(host):
    command, other = (proc.stat(host.start("sleep", 600).pid).key for _ in range(2))
    opening, asking = socket.socketpair(type=socket.SOCK_SEQPACKET)
    thread = threading.Thread(target=memory_access.open_for_engine, args=[opening, command])
    thread.start()
    with asking:
        assert memory_access._ask(asking, other) is None
        memory = memory_access._ask(asking, command)
        assert os.readlink(f"/proc/self/fd/{memory}") == f"/proc/{command.pid}/mem"
        os.close(memory)
    thread.join()


def test_command_that_has_not_executed_has_no_stack(host):
    host.configure(sample_seconds=0.1)
    command = ["python", "-c", HELD, "run", "--tier", "procfs", "--", "true"]
    host.start(*command, stdin=subprocess.PIPE).read_line()
    [job] = wait_until(lambda: host.ask("jobs"), "the job to be stored")
    assert host.ask("stacks", "--job", job["id"])[0]["groups"] == []


def test_py_spy_is_looked_for_by_many_threads_at_once(host):
    program = (
        "import sys; from concurrent.futures import ThreadPoolExecutor\n"
        "from rankwatch.sources.python.py_spy import find_py_spy\n"
        "sys.setswitchinterval(1e-6)\n"
        "assert all(ThreadPoolExecutor(8).map(lambda _: find_py_spy(), range(8)))"
    )
    host.run("python", "-c", program)
