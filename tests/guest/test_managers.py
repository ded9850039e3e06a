"""Real Slurm and runc."""

import shlex

import pytest

from support.managers import CONTAINER, in_container, start_slurm, stop_slurm
from support.reports import MIB, functions, launcher, one_screen, rank, root_cause


@pytest.fixture
def slurm(guest):
    start_slurm(guest)
    yield
    stop_slurm(guest)


def job_number(guest):
    return guest.shell("squeue -h -t running -o %i")


@pytest.mark.usefixtures("slurm")
class TestSlurm:
    @pytest.mark.ci_kernel("6.1")
    def test_cancel(self, guest):
        job = guest.start("srun", "-n", 2, *guest.job("rank"))
        pids, number = job.ready(), job_number(guest)
        guest.run("scancel", number)
        job.wait()
        report = guest.ask("why", pids[1])
        assert [each["cause"] for each in report["findings"]] == ["scheduler"] * 2
        assert (report["job"]["launcher"], report["job"]["world_size"]) == ("srun", 2)
        assert "Slurm keeps track" in rank(report, 1)["placement"]["reason"]
        assert f"job {number} was cancelled" in one_screen(guest, pids[1])

    def test_time_limit_of_a_batch_script(self, guest):
        command = shlex.join(map(str, guest.toy_job("--wait-to-be-stopped")))
        guest.shell("rm -f /var/tmp/batch.log; touch /var/tmp/batch.log")
        guest.run("sbatch", "--output=/var/tmp/batch.log", "--open-mode=append", "--wrap", command)
        log = guest.start("tail", "-n+1", "-f", "/var/tmp/batch.log")
        pids, number = log.ready(), job_number(guest)
        guest.run("scontrol", "update", f"JobId={number}", "EndTime=now")
        guest.await_true(f"test ! -e /proc/{log.launcher}")
        log.process.terminate()
        root_cause(guest.ask("why", pids[0]), "scheduler", log.launcher)
        assert f"job {number} reached its time limit" in one_screen(guest, log.launcher)

    def test_memory_limit_ends_one_task_and_slurm_the_other(self, guest):
        job = guest.start(
            "srun", "-n", 2, "--mem=150M", "--kill-on-bad-exit", *guest.job("rank"), "allocate"
        )
        pids, number = job.ready(), job_number(guest)
        guest.run("kill", "-USR1", pids[1])
        job.wait()
        report = guest.ask("why", pids[1])
        root = root_cause(report, "oom_cgroup", pids[1])
        assert root["memory"]["limit"] == 150 * MIB
        assert (rank(report, 0)["cause"], rank(report, 0)["caused_by"]) == (
            "launcher_teardown",
            root["id"],
        )
        said = f"Slurm job {number} ran out of memory (OOM) at its limit"
        assert said in one_screen(guest, pids[1])

    @pytest.mark.parametrize(
        "inner", ["toy_job", pytest.param("torchrun", marks=pytest.mark.torch)]
    )
    def test_launcher_under_srun(self, guest, inner):
        before = len(guest.ask("jobs", "--limit", 1000))
        job = guest.start("srun", "-n", 1, "-c", 2, *getattr(guest, inner)())
        victim = job.ready()[1]
        guest.run("kill", "-9", victim)
        job.wait()
        report = guest.ask("why", victim)
        assert root_cause(report, "killed_by_process", victim)["rank"] == 1
        assert launcher(report)["name"] == {"toy_job": "launch.py", "torchrun": "torchrun"}[inner]
        assert len(guest.ask("jobs", "--limit", 1000)) == before + 1


@pytest.mark.parametrize(
    "signal", [pytest.param("TERM", marks=pytest.mark.ci_kernel("6.12")), "KILL"]
)
def test_container_is_stopped(guest, signal):
    job = guest.start(*in_container(guest, *guest.toy_job("--wait-to-be-stopped")))
    inner_pid = job.ready()[1]
    outer_pid = next(row["pid"] for row in guest.ask("ps") if row["ns_pid"] == inner_pid)
    guest.run("runc", "kill", CONTAINER, signal)
    job.wait()
    report = guest.ask("why", outer_pid)
    root = root_cause(report, "container_stop", launcher(report)["pid"])
    follows = {"TERM": "launcher_teardown", "KILL": "container_stop"}[signal]
    assert (rank(report, 1)["cause"], rank(report, 1)["caused_by"]) == (follows, root["id"])
    assert functions(rank(report, 1))[-1] == "<module>"
    assert "container c0ffee42c0ff was stopped" in one_screen(guest, outer_pid)
