"""The stack at the moment of death, compared with what the interpreter itself says."""

import os
import re
import shutil
import signal
import sys

import pytest

from support.machine import CHECKOUT
from support.probe_maps import await_interpreter
from support.processes import find_started
from support.pythons import conda_python, shared_python
from support.reports import functions, one_screen, rank, root_cause, subject

pytestmark = pytest.mark.usefixtures("ebpf")
RELEASES = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"]


def kill_deep(host, *python, levels=70, number=signal.SIGKILL):
    job = host.watch(*python, host.jobs / "deep.py", levels)
    ready = job.expect("ready")[-1]
    os.kill(ready["pid"], number)
    return host.report(job)["root_cause"], ready


def assert_exact(root, ready):
    assert len(ready["main"]) > 80
    assert (root["stack"], root["stack_age"]) == (ready["main"], 0)
    assert root["threads"][0]["main"] and root["threads"][0]["complete"]
    assert ready["helper"] in [each["stack"] for each in root["threads"]]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGQUIT])
def test_every_frame_of_every_thread(host, number):
    root, ready = kill_deep(host, "python", number=number)
    assert_exact(root, ready)
    answer = one_screen(host)
    assert re.search(r"Stack deep\.py:\d+ in wait ", answer)
    assert answer.count("descend") <= 1


@pytest.mark.parametrize("build", ["static", "shared and stripped"])
@pytest.mark.parametrize(
    "release",
    [RELEASES[0], *(pytest.param(r, marks=pytest.mark.full) for r in RELEASES[1:-1]), RELEASES[-1]],
)
def test_release(host, release, build):
    python = [conda_python(release)] if build == "static" else shared_python(release, host.folder)
    assert_exact(*kill_deep(host, *python))


@pytest.mark.full
def test_offsets_are_what_the_script_makes(host):
    """It fails on a release that differs from the table."""
    shutil.copytree(CHECKOUT / "scripts", host.folder / "scripts")
    table = "rankwatch/sources/python/offsets.json"
    (host.folder / table).parent.mkdir(parents=True)
    host.run("python", "scripts/python_offsets.py", *map(conda_python, RELEASES))
    assert (host.folder / table).read_text() == (CHECKOUT / table).read_text()


def test_interpreter_that_was_deleted_in_its_own_namespaces(host):
    copy = f"mount -t tmpfs none /mnt; cp {os.path.realpath(sys.executable)} /mnt/python3"
    script = f'{copy}; exec 9</mnt/python3; rm /mnt/python3; /proc/self/fd/9 "$@"; exit $?'
    contained = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, "sh"]
    job = host.watch(*contained, host.jobs / "deep.py", 70, env={"PYTHONHOME": sys.base_prefix})
    ready = job.expect("ready")[-1]
    os.kill(find_started(ready["pid"], ready["namespace"]).pid, signal.SIGKILL)
    assert_exact(host.report(job)["root_cause"], ready)


def test_stack_beyond_the_limit_keeps_its_inner_frames_and_says_so(host):
    root, ready = kill_deep(host, "python", levels=600)
    assert 200 < len(root["stack"]) < 600
    assert root["stack"] == ready["main"][: len(root["stack"])]
    assert "the rest could not be read" in one_screen(host)


def test_faulting_thread_comes_first(host):
    job = host.watch("python", host.jobs / "deep.py", 3, "crash")
    ready = job.expect("ready")[-1]
    root = root_cause(host.report(job), "segfault", ready["pid"])
    assert functions(root)[:2] == ["string_at", "announce"]
    assert (root["threads"][0]["main"], root["threads"][1]["stack"]) == (False, ready["main"])


def test_handled_signal_has_the_stack_of_the_work_that_it_stopped(host):
    job = host.watch(
        *host.toy_job("leave_slowly", "--shut-down-on", "SIGTERM", "--wait-to-be-stopped")
    )
    pids = job.ready()
    os.kill(pids[1], signal.SIGTERM)
    root = root_cause(host.report(job), "killed_by_process", pids[1])
    assert (root["exit"]["code"], root["stack"][-1]["file"]) == (1, str(host.jobs / "rank.py"))


def test_forked_worker_and_stopped_rank_have_their_own_stacks(host):
    job = host.watch(*host.toy_job("--worker", "needed", "--wait-to-be-stopped"))
    worker = job.expect("ready", 2)[1]["worker"]
    os.kill(worker, signal.SIGKILL)
    report = host.report(job)
    assert "start_worker" in functions(root_cause(report, "killed_by_process", worker))
    assert "start_worker" not in functions(rank(report, 0)) != []


def test_worker_that_was_forked_before_its_ranks_python_was_found_has_a_stack(host):
    daemon = host.start_daemon()
    daemon.process.send_signal(signal.SIGSTOP)
    ready = host.start(*host.toy_job("--worker", "needed")).expect("ready", 2)[1]
    daemon.process.send_signal(signal.SIGCONT)
    await_interpreter(worker := ready["worker"], ready["namespace"])
    host.kill(worker)
    assert "start_worker" in functions(subject(host.ask("why", worker)))


def await_sample(host, job):
    """Samples are announced nowhere, but the finding of a living rank shows the latest."""
    pid = job.expect("ready")[-1]["pid"]
    host.await_report(pid, lambda report: functions(report["findings"][0])[:1] == ["wait"])
    return pid


@pytest.mark.parametrize("tier", ["procfs", "libbpf"])
def test_sample_with_its_age_stands_in(host, tier):
    """In the libbpf tier, for a release that the probes do not know."""
    python = "python" if tier == "procfs" else conda_python("3.8")
    host.start_daemon("--tier", tier)
    job = host.watch(python, host.jobs / "deep.py", 70)
    os.kill(await_sample(host, job), signal.SIGKILL)
    root = host.report(job)["root_cause"]
    assert functions(root)[0] == "wait"
    assert len(root["stack"]) == len(job.events[0]["main"])
    assert 0 < root["stack_age"] < 60
    assert "(sampled " in one_screen(host)


@pytest.mark.full
def test_unknown_kind_of_build_gives_no_wrong_stack(host):
    root, _ = kill_deep(host, conda_python("3.14", free_threaded=True))
    assert root["stack_age"] != 0  # none, or a sample
