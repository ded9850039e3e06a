"""Each cause and each order of events, with ranks that start fast."""

import os
import signal

import pytest

from support.reports import assert_follows_root, launcher, rank, root_cause, subject

pytestmark = pytest.mark.usefixtures("ebpf")

# Without it the launcher's SIGTERM can replace the status of a rank that is on its way out.
NO_TEARDOWN = {"NO_TEARDOWN": "1"}


def start(host, *options, ranks=2, **settings):
    job = host.watch(*host.toy_job(*options, ranks=ranks), **settings)
    return job, job.ready(ranks)


def test_peer_that_fails_by_itself_is_peer_lost(host):
    job, pids = start(host, env=NO_TEARDOWN)
    os.kill(pids[1], signal.SIGKILL)
    peer = rank(host.report(job), 0)
    assert (peer["cause"], peer["confidence"], peer["exit"]["code"]) == ("peer_lost", "inferred", 1)
    answer = host.run("rankwatch", "why", pids[0]).stdout
    assert answer.startswith(f"Rank 0 (pid {pids[0]}) failed after rank 1 had failed.")
    assert f"Rank 1 (pid {pids[1]}) was killed by" in answer


def test_first_to_hang_up_is_the_root_cause_though_it_exits_last(host):
    job, pids = start(host, "leave_then_exit", env=NO_TEARDOWN)
    os.kill(pids[1], signal.SIGUSR1)
    host.await_exit(pids[0])
    os.kill(pids[1], signal.SIGUSR2)
    report = host.report(job)
    assert root_cause(report, "exit_status", pids[1])["exit"]["code"] == 3
    assert rank(report, 0)["cause"] == "peer_lost"


def test_ranks_that_fail_alike_do_not_blame_each_other(host):
    job = host.watch(*host.job("launch"), 2, "sh", "-c", "exit 7", env=NO_TEARDOWN)
    report = host.report(job)
    assert [rank(report, number)["cause"] for number in (0, 1)] == ["exit_status"] * 2


def test_teardown_escalates_to_sigkill(host):
    job, pids = start(host, "--survive", "SIGTERM", "--wait-to-be-stopped", env={"GRACE": "0.2"})
    os.kill(pids[1], signal.SIGKILL)
    report = host.report(job)
    root_cause(report, "killed_by_process", pids[1])
    peer = rank(report, 0)
    assert (peer["cause"], peer["exit"]["signal"]) == ("launcher_teardown", "SIGKILL")
    assert "SIGKILL followed" in peer["basis"][-1]
    assert peer["sender"]["pid"] == job.launcher


def test_handled_signal_that_starts_a_shutdown_is_the_cause(host):
    job, pids = start(host, "--shut-down-on", "SIGTERM", env=NO_TEARDOWN)
    os.kill(pids[1], signal.SIGTERM)
    root = root_cause(host.report(job), "killed_by_process", pids[1])
    assert (root["exit"]["code"], root["confidence"]) == (1, "inferred")


@pytest.mark.parametrize("status", [0, 1])
def test_obeyed_signal_is_the_cause_though_the_launcher_cuts_the_exit_short(host, status):
    job, pids = start(host, "--shut-down-on", "SIGTERM", "--with-status", status, "--linger")
    os.kill(pids[1], signal.SIGTERM)
    root = root_cause(host.report(job), "killed_by_process", pids[1])
    assert (root["exit"]["signal"], root["sender"]["pid"]) == ("SIGTERM", os.getpid())


def test_survived_signal_does_not_hide_a_later_crash(host):
    job, pids = start(host, "segfault", "--survive", "SIGTERM")
    os.kill(pids[1], signal.SIGTERM)
    job.expect("survived")
    os.kill(pids[1], signal.SIGUSR1)
    root_cause(host.report(job), "segfault", pids[1])


def test_storm_of_handled_signals_does_not_hide_the_kill(host):
    job, pids = start(host)
    os.kill(pids[1], signal.SIGSTOP)
    for _ in range(50_000):
        os.kill(pids[1], signal.SIGUSR2)
    sender = host.start("kill", "-9", pids[1])
    assert root_cause(host.report(job), "killed_by_process", pids[1])["sender"]["pid"] == sender.pid


@pytest.mark.parametrize("leaving", [[], ["--linger"]], ids=["at once", "slowly"])
def test_killed_worker_is_the_root_cause_when_its_rank_fails(host, leaving):
    job, _ = start(host, "--worker", "needed", *leaving)
    worker = job.expect("ready", 2)[1]["worker"]
    os.kill(worker, signal.SIGKILL)
    report = host.report(job)
    root = root_cause(report, "killed_by_process", worker)
    assert (root["role"], root["rank"]) == ("worker", 1)
    assert (rank(report, 1)["cause"], rank(report, 1)["caused_by"]) == ("worker_lost", root["id"])
    assert_follows_root(report, rank(report, 0))


@pytest.mark.parametrize(
    ("options", "env"),
    [(["--wait-to-be-stopped"], {}), ([], NO_TEARDOWN)],
    ids=["and is stopped", "and loses its peer"],
)
def test_killed_worker_is_no_root_cause_when_its_rank_goes_on(host, options, env):
    host.start_daemon()
    job, pids = start(host, "--worker", "optional", *options, env=env)
    worker = job.expect("ready", 2)[1]["worker"]
    host.kill(worker)
    report = host.ask("why", worker)
    assert (subject(report)["cause"], report["root_cause"]) == ("killed_by_process", None)
    os.kill(pids[0], signal.SIGKILL)
    root_cause(host.report(job), "killed_by_process", pids[0])


def test_killed_launcher_leaves_its_ranks_running(host):
    job, pids = start(host)
    os.kill(job.launcher, signal.SIGKILL)
    report = host.report(job)
    root = root_cause(report, "killed_by_process", job.launcher)
    assert (job.wait(), report["final"]) == (-signal.SIGKILL, False)
    assert f"kill {pids[0]} {pids[1]}" in root["advice"][-1]


def test_wrapper_shell_yields_to_its_interpreter(host):
    script = 'python -c pass; "$@"; exit $?'
    job = host.watch(*host.job("launch"), 2, "bash", "-c", script, "bash", *host.job("rank"))
    pids = job.ready()
    wrapper = int(host.run("ps", "-o", "ppid=", pids[1]).stdout)
    os.kill(pids[1], signal.SIGKILL)
    report = host.report(job)
    assert root_cause(report, "killed_by_process", pids[1])["role"] == "rank"
    assert sorted(each["role"] for each in report["findings"]) == ["launcher", "rank", "rank"]
    assert subject(host.ask("why", wrapper))["pid"] == pids[1]


def test_script_that_runs_several_jobs_is_explained_by_the_one_that_failed(host):
    healthy = " ".join(map(str, host.toy_job("--steps", 1)))
    job = host.watch("bash", "-c", f'{healthy}; "$@"; exit $?', "bash", *host.toy_job())
    pids = job.ready(4)
    os.kill(pids[0], signal.SIGKILL)
    report = host.report(job)
    root_cause(report, "killed_by_process", pids[0])
    assert launcher(report)["name"] == "launch.py"
    assert [each["state"] for each in host.ask("jobs")] == ["failed", "completed"]


def test_ranks_started_through_a_shell_each_are_one_job(host):
    start_rank = f"WORLD_SIZE=2 python {host.jobs}/rank.py; exit $?"
    job = host.watch(
        "bash", "-c", f"sh -c 'RANK=0 {start_rank}' & sh -c 'RANK=1 {start_rank}' & wait"
    )
    pids = job.ready()
    host.kill(pids[1])
    host.kill(pids[0], signal.SIGTERM)
    report = host.report(job)
    root_cause(report, "killed_by_process", pids[1])
    assert rank(report, 0)["pid"] == pids[0]


def test_lone_script_is_a_job_of_one(host):
    job = host.watch(*host.job("rank"))
    (pid,) = job.ready(1).values()
    os.kill(pid, signal.SIGKILL)
    report = host.report(job)
    assert root_cause(report, "killed_by_process", pid)["summary"].startswith("rank.py (pid")
    assert (report["job"]["launcher"], len(report["findings"])) == (None, 1)


def test_rank_variables_are_found_behind_a_huge_environment(host):
    noise = {f"SERVICE_{number}_PORT": "tcp://service:443" for number in range(3000)}
    job, pids = start(host, env={"LONG": "RANK=7 " * 15_000, **noise})
    os.kill(pids[1], signal.SIGKILL)
    assert root_cause(host.report(job), "killed_by_process", pids[1])["rank"] == 1


def test_inherited_rank_variables_do_not_make_the_launcher_a_rank(host):
    outer = {"RANK": "0", "WORLD_SIZE": "1"}
    job = host.watch(*host.toy_job(), env=outer)
    pids = job.ready()
    os.kill(pids[0], signal.SIGKILL)
    report = host.report(job)
    root_cause(report, "killed_by_process", pids[0])
    assert len(report["findings"]) == 3
    assert len(host.ask("jobs")) == 1


def test_rank_that_obeys_a_signal_with_status_0_is_still_the_cause(host):
    job, pids = start(host, "--shut-down-on", "SIGTERM", "--with-status", 0, env=NO_TEARDOWN)
    os.kill(pids[1], signal.SIGTERM)
    report = host.report(job)
    assert root_cause(report, "killed_by_process", pids[1])["exit"]["code"] == 0
    assert rank(report, 0)["cause"] == "peer_lost"


def test_peer_that_left_early_is_named(host):
    job, pids = start(host, "finish_early", env=NO_TEARDOWN)
    os.kill(pids[1], signal.SIGUSR1)
    root = root_cause(host.report(job), "peer_lost", pids[0])
    assert root["confidence"] == "inferred"
    assert "rank 1 had already finished and exited" in root["summary"]


def test_peer_that_is_stopped_while_leaving_early_is_not_said_to_have_raised(host):
    job, pids = start(host, "leave_slowly")
    os.kill(pids[1], signal.SIGUSR1)
    (advice,) = root_cause(host.report(job), "unknown", pids[1])["advice"]
    assert "printed no exception" in advice and "same number of steps" in advice


def test_time_limit_of_timeout(host):
    root = host.report(host.watch("timeout", "0.5", "python", "-c", "import time; time.sleep(600)"))
    assert "time limit" in root["root_cause"]["advice"][0]


def test_closed_terminal(host):
    master, slave = os.openpty()
    job = host.start(
        "setsid",
        "--ctty",
        "--wait",
        "rankwatch",
        "run",
        "--report",
        host.report_file,
        "--",
        *host.toy_job("--wait-to-be-stopped"),
        stdin=slave,
    )
    job.ready()
    os.close(slave)
    os.close(master)
    root_cause(host.report(job), "terminal_hangup", job.launcher)
