"""Each launcher, for real: its ranks are found, and its way of ending them is understood."""

import json
import os
import signal
import subprocess

import pytest

from support.machine import free_port
from support.reports import assert_follows_root, functions, launcher, one_screen, rank, root_cause
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("ebpf")


def kill_rank(host, job, number, name):
    pids = job.ready()
    os.kill(pids[number], signal.SIGKILL)
    job.wait()
    report = host.ask("why")
    root = root_cause(report, "killed_by_process", pids[number])
    assert (report["job"]["launcher"], report["job"]["world_size"]) == (name, 2)
    assert (root["role"], root["rank"], root["sender"]["pid"]) == ("rank", number, os.getpid())
    assert root["stack"]
    assert_follows_root(report, rank(report, 1 - number))
    one_screen(host)
    return report


@pytest.mark.full
def test_deepspeed(host):
    host.start_daemon()
    options = ["--num_gpus", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    script = [host.jobs / "rank.py", "--wait-to-be-stopped"]
    job = host.start("deepspeed", *options, *script, env={"DS_ACCELERATOR": "cpu"})
    kill_rank(host, job, 0, "deepspeed")
    assert len(host.ask("jobs")) == 1


def test_signal_that_a_script_passes_on_is_credited_to_its_sender(host):
    script = '"$@" & trap "kill $!" TERM; wait; wait $!'
    job = host.watch("bash", "-c", script, "bash", *host.toy_job("--wait-to-be-stopped"))
    job.ready()
    os.kill(int(host.run("ps", "-o", "ppid=", job.launcher).stdout), signal.SIGTERM)
    report = host.report(job)
    assert root_cause(report, "killed_by_process", job.launcher)["sender"]["pid"] == os.getpid()
    assert {rank(report, number)["cause"] for number in (0, 1)} == {"launcher_teardown"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"], "mpirun"),
        (["mpiexec.mpich"], "mpiexec"),
    ],
    ids=["Open MPI", "MPICH"],
)
def test_mpi(host, command, name):
    kill_rank(host, host.watch(*command, "-n", 2, *host.job("rank")), 1, name)


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.full)])
def test_multiprocessing(host, method):
    report = kill_rank(host, host.watch(*host.job("spawned"), method), 1, "spawn")
    assert launcher(report)["name"] == report["job"]["program"] == "spawned.py"
    assert len(host.ask("jobs")) == 1


@pytest.mark.full
def test_exception_that_a_spawned_rank_never_prints(host):
    host.start_daemon()
    job = host.start(*host.job("spawned"), "spawn")
    pids = job.ready()
    os.kill(pids[1], signal.SIGUSR1)
    job.wait()
    root = root_cause(host.ask("why"), "python_exception", pids[1])
    assert root["exception"] == {"type": "ValueError", "message": "the batch has 7 columns, not 8"}


@pytest.mark.full
def test_spawned_ranks_that_exit_with_0_when_their_parent_is_killed(host):
    host.start_daemon()
    job = host.start(*host.job("spawned"), "spawn")
    pids = job.ready()
    os.kill(job.pid, signal.SIGKILL)
    host.await_exit(pids[0]), host.await_exit(pids[1])
    report = host.ask("why", pids[0])
    root = root_cause(report, "killed_by_process", job.pid)
    assert {(rank(report, each)["cause"], rank(report, each)["caused_by"]) for each in pids} == {
        ("parent_death", root["id"])
    }


@pytest.mark.full
def test_lightning_whose_first_rank_then_kills_itself(host):
    report = kill_rank(host, host.watch(*host.job("spawned"), "lightning"), 1, "lightning")
    first = rank(report, 0)
    assert (first["cause"], first["exit"]["signal"]) == ("launcher_teardown", "SIGKILL")
    assert report["root_cause"]["phase"]["name"] == "training"


@pytest.mark.full
def test_ray(host):
    settings = {
        "PYTHONPATH": str(host.jobs),
        "RAY_TMPDIR": str(host.folder),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    job = host.watch(*host.job("spawned"), "ray", env=settings)
    pids = job.ready()
    os.kill(pids[1], signal.SIGKILL)
    report = host.report(job)
    assert (
        root_cause(report, "killed_by_process", pids[1])["rank"],
        report["job"]["launcher"],
    ) == (1, "ray")
    assert rank(report, 0)["pid"] == pids[0]


def test_lone_script_under_the_daemon(host):
    host.start_daemon()
    job = host.start(*host.job("rank"), "raise_error")
    (pid,) = job.ready(1).values()
    host.await_ranks(1)
    os.kill(pid, signal.SIGUSR1)
    job.wait()
    report = host.ask("why")
    assert functions(root_cause(report, "python_exception", pid))[0] == "raise_error"
    assert (report["job"]["launcher"], report["final"]) == (None, True)


def test_worker_that_a_lone_script_started_before_it_was_known_for_a_job(host):
    host.start_daemon()
    job = host.start(*host.job("rank"), "--worker", "needed")
    worker = job.expect("ready")[-1]["worker"]
    wait_until(lambda: [row["workers"] for row in host.ask("ps")] == [1], "the worker to be seen")
    os.kill(worker, signal.SIGKILL)
    job.wait()
    assert root_cause(host.ask("why"), "killed_by_process", worker)["role"] == "worker"


@pytest.mark.full
def test_accelerate_with_one_process(host):
    job = host.watch(
        "accelerate", "launch", "--cpu", host.jobs / "rank.py", "raise_error", "--steps", 1
    )
    report = host.report(job)
    root = root_cause(report, "python_exception", job.ready(1)[-1])
    assert (root["role"], report["job"]["launcher"]) == ("rank", "accelerate")


def test_script_in_an_interactive_slurm_step(host):
    host.start_daemon()
    step = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    script = f"python {host.jobs}/rank.py raise_error --steps 1; rankwatch jobs --json >&2"
    rows = json.loads("[" + host.run("bash", "-c", script, env=step).stderr.partition("\n[")[2])
    assert [(each["program"], each["cause"]) for each in rows] == [("rank.py", "python_exception")]


def test_traceback_that_mpirun_repeats_is_not_its_own(host):
    job = host.watch(
        "mpirun.openmpi",
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        2,
        *host.job("rank"),
        "log_go_on_and_exit",
    )
    pids = job.ready()
    os.kill(pids[1], signal.SIGUSR1)
    root_cause(host.report(job), "exit_status", pids[1])


def test_tools_written_in_python_are_no_jobs(host):
    host.start_daemon()
    assert host.run("python", "-m", "json.tool", "missing", check=False).returncode
    assert host.run("python", "-c", "1/0", check=False).returncode
    server = host.start("python", "-c", "print(flush=True); input()", stdin=subprocess.PIPE)
    server.read_line()
    assert host.ask("ps") == []
    server.process.terminate()
    server.wait()
    assert host.ask("jobs") == []


def test_script_that_a_notebook_starts_is_a_job_of_its_own(host):
    host.start_daemon()
    (host.folder / "sweep.py").write_text(
        "import subprocess, sys\ninput()\nsubprocess.run(sys.argv[1:])\nprint(flush=True)\ninput()"
    )
    sweep = host.start("python", "sweep.py", *host.job("rank"), stdin=subprocess.PIPE, bufsize=0)
    host.await_ranks(1)
    sweep.process.stdin.write(b"\n")
    host.kill(pid := sweep.ready(1)[-1])
    assert root_cause(host.ask("why"), "killed_by_process", pid)["role"] == "rank"
    assert [row["pid"] for row in host.ask("ps")] == [sweep.pid]
