"""`rankwatch selftest`, as root and without privileges, and its refusals of --gpu."""

import os
import shutil
import signal

import pytest

from rankwatch.cli.selftest.gpus import idle_gpus, why_not_still_idle
from rankwatch.model.selftest import PROGRAM
from rankwatch.sources import proc
from support.gpus import FakeGpus
from support.processes import command_of, descendants
from support.reports import rank
from support.users import ALICE, as_caller, let_users_in
from support.waiting import wait_until

ANSWERS = {
    "healthy": None,
    "kill": "killed_by_process",
    "crash": "segfault",
    "exception": "python_exception",
    "stall": "hang_blocked",
}
SECOND_GPU = "GPU-00000000-0000-0000-0000-000000000001"


@pytest.fixture
def gpus(host):
    host.environment.pop("CUDA_VISIBLE_DEVICES", None)
    return FakeGpus(host)


def refusal(host, *options, **variables):
    done = host.run("rankwatch", "selftest", *options, check=False, env=variables)
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr.removeprefix("rankwatch: ").rstrip()


@pytest.mark.usefixtures("ebpf")
@pytest.mark.full
def test_answers_replay_and_the_nodes_daemon_tells_nobody(host):
    host.start_daemon()
    within_a_job = {"RANK": "3", "WORLD_SIZE": "8", "SLURM_PROCID": "3"}
    result = host.ask("selftest", "--output", "out", env=within_a_job)
    assert (result["passed"], result["tier"], result["gpus"]) == (True, "libbpf", [])
    assert {check["name"]: check["cause"] for check in result["checks"]} == ANSWERS
    for check in result["checks"]:
        report = host.ask("why", "--bundle", check["bundle"])
        told = report["root_cause"] or report["job"]["stall"] or {}
        assert told.get("cause") == check["cause"]
    assert "ValueError: raised on purpose" in (host.folder / "out/exception.log").read_text()

    assert "segfault" in {job["cause"] for job in host.ask("jobs")}
    real = host.failed_job()
    assert [event["pid"] for event in wait_until(lambda: host.ask("events"), "an event")] == [real]


@pytest.mark.full
@pytest.mark.usefixtures("ebpf")
def test_fault_of_the_node_in_one_of_its_jobs_is_told(host, gpus):
    host.jobs = shutil.copytree(host.jobs, host.folder / "jobs")
    shutil.copy(host.jobs / "rank.py", host.jobs / PROGRAM)
    host.configure(sample_seconds=0.1)
    host.start_daemon()
    job = host.start(*host.toy_job("raise_cuda_error", program=PROGRAM.removesuffix(".py")))
    gpus.give(pids := job.ready())
    gpus.add("xid 1 79")
    host.await_report(pids[1], lambda report: rank(report, 1)["gpus"][0]["errors"])
    os.kill(pids[1], signal.SIGUSR1)
    (event,) = wait_until(lambda: host.ask("events"), "an event")
    assert (event["cause"], event["avoid_node"]) == ("gpu_fault", True)


@pytest.mark.full
def test_table_without_privileges_or_a_network(host):
    shared = let_users_in(host)
    command = ["unshare", "--net", *as_caller(ALICE), "rankwatch", "selftest"]
    lines = host.run(*command, env={"TMPDIR": str(shared)}).stdout.splitlines()
    rows = {line.split()[0]: line.split()[1] for line in lines[1:-4] if not line.startswith(" ")}
    assert rows == dict.fromkeys(ANSWERS, "passed")
    assert lines[2].endswith("unknown") and "Only eBPF sees who sent a signal" in lines[3]
    assert lines[-3] == "5 of 5 checks passed in the procfs tier."
    assert [str(each) for each in shared.iterdir()] == [lines[-1]]


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.full)]
)
def test_no_process_outlives_it(host, ending):
    selftest = host.start("rankwatch", "selftest", env={"TMPDIR": str(host.folder)})
    wait_until(lambda: list(host.folder.glob("rankwatch-check-*/go")), "the first job")
    started = descendants(selftest.pid)
    assert any(PROGRAM in command_of(each.key.pid) for each in started)
    os.kill(selftest.pid, ending)
    assert selftest.wait() == (130 if ending == signal.SIGINT else -ending)
    wait_until(lambda: not any(proc.is_alive(each.key) for each in started), "its processes to go")


@pytest.mark.parametrize(
    ("state", "reasons"),
    [
        (["process 0 4242 300"], "GPU 0 is in use by pid 4242; GPU 1 is in use (97% busy)"),
        pytest.param(
            ["unlisted 0 2048", "lost 1"],
            "GPU 0 is in use (2.0 GiB of its memory); GPU 1 does not answer",
            marks=pytest.mark.full,
        ),
    ],
)
def test_gpu_in_use_is_refused(host, gpus, state, reasons):
    gpus.add(*state)
    assert refusal(host, "--gpu") == f"--gpu needs an idle GPU: {reasons}"


def test_pytorch_is_shown_only_the_idle_gpu(host, gpus):
    gpus.add("process 0 4242 300", "idle 1 1")
    (python := host.folder / "python").write_text('#!/bin/sh\necho "saw $CUDA_VISIBLE_DEVICES"')
    python.chmod(0o755)
    assert refusal(host, "--gpu", "--python", python).endswith(f"{python} saw {SECOND_GPU}")


@pytest.mark.full
def test_gpu_that_a_job_takes_meanwhile_is_left_to_it(host, gpus, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in ("LD_LIBRARY_PATH", "FAKE_NVML"):
        monkeypatch.setenv(name, host.environment[name])
    gpus.add("process 0 4242 300", "idle 1 1")
    chosen = idle_gpus()
    assert why_not_still_idle(chosen) == ""
    gpus.add("process 1 4343 300")
    assert why_not_still_idle(chosen) == "GPU 1 is in use by pid 4343"


def test_bad_input(host, gpus):
    gpus.add("idle 0 1")
    assert refusal(host, "--python", "python") == "--python is only for --gpu"
    assert refusal(host, "--output", "gpus") == "cannot write to gpus: it is not a folder"
    assert refusal(host, "--output", ".").endswith("empty folder, and . has files")
    assert refusal(host, "--gpu", "--python", "nowhere").endswith("nowhere is not a program")
    assert refusal(host, "--gpu", CUDA_VISIBLE_DEVICES="7").endswith("names none that NVML lists")
    gpus.add("init 9")
    assert refusal(host, "--gpu") == "--gpu needs a GPU: no NVIDIA driver was found"
