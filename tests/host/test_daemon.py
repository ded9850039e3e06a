"""`daemon --under`, the client and the store."""

import os
import signal
import stat

import pytest

import rankwatch
from support.reports import launcher, rank, root_cause, subject

pytestmark = pytest.mark.usefixtures("ebpf")


def test_job_needs_no_wrapper_and_its_finding_is_there_at_once(host):
    host.start_daemon()
    job = host.start(*host.toy_job("--worker", "optional"))
    pids = job.ready()
    listed = [(row["role"], row["pid"], row["workers"]) for row in host.ask("ps")]
    assert listed == [("launcher", job.pid, 0), ("rank", pids[0], 1), ("rank", pids[1], 1)]
    assert subject(host.ask("why", pids[1]))["cause"] == "running"

    host.kill(pids[1])
    report = rankwatch.Client(str(host.socket)).why(pids[1])
    assert report.subject == report.root_cause.id
    assert (report.root_cause.cause, report.root_cause.sender.pid) == (
        "killed_by_process",
        os.getpid(),
    )
    job.wait()
    assert host.ask("ps") == []
    assert [(row["state"], row["cause"]) for row in host.ask("jobs")] == [
        ("failed", "killed_by_process")
    ]


def test_running_job_is_adopted(host):
    job = host.start(*host.toy_job("--worker", "needed"))
    worker = job.expect("ready", 2)[1]["worker"]
    host.start_daemon()
    os.kill(worker, signal.SIGKILL)
    job.wait()
    report = host.ask("why", worker)
    assert root_cause(report, "killed_by_process", worker)["rank"] == 1
    assert "launch.py 2" in report["job"]["command"]


def test_only_the_given_tree_is_watched(host):
    inside = host.start(*host.toy_job())
    inside.ready()
    before = host.start(*host.toy_job())
    before.ready()
    host.start_daemon(under=inside.pid)
    after = host.watch(*host.toy_job())
    os.kill(after.ready()[0], signal.SIGKILL)
    assert host.report(after)["root_cause"]["rank"] == 0  # through an engine of its own
    assert [row["pid"] for row in host.ask("ps") if row["role"] == "launcher"] == [inside.pid]


def test_two_jobs_at_once_stay_apart(host):
    host.start_daemon()
    jobs = [host.start(*host.toy_job()) for _ in range(2)]
    pids = [job.ready() for job in jobs]
    os.kill(pids[0][1], signal.SIGKILL)
    jobs[0].wait()
    assert host.ask("why", pids[1][1])["root_cause"] is None
    root_cause(host.ask("why"), "killed_by_process", pids[0][1])


def test_ids_and_findings_survive_a_restart(host):
    daemon = host.start_daemon()
    job = host.start(*host.toy_job("--wait-to-be-stopped", ranks=3), env={"NO_TEARDOWN": "1"})
    pids = job.ready(3)
    host.kill(pids[2])
    before = host.ask("why", pids[2])
    daemon.process.terminate()
    assert daemon.wait() == 0
    host.kill(pids[1])
    host.start_daemon()
    host.kill(pids[0])
    job.wait()

    after = host.ask("why", "--job", before["job"]["id"])
    assert after["root_cause"] == before["root_cause"]
    assert {each["id"] for each in after["findings"]} == {each["id"] for each in before["findings"]}
    assert (rank(after, 1)["cause"], rank(after, 1)["exit"]["signal"]) == ("unknown", None)
    assert rank(after, 0)["cause"] == "killed_by_process"


def test_run_gets_its_report_from_a_restarted_daemon(host):
    daemon = host.start_daemon()
    job = host.watch(*host.toy_job())
    pids = job.ready()
    daemon.process.terminate()
    daemon.wait()
    host.start_daemon()
    os.kill(pids[1], signal.SIGKILL)
    root_cause(host.report(job), "killed_by_process", pids[1])


def test_store_is_private_and_answers_without_the_daemon(host):
    daemon = host.start_daemon()
    job = host.start(*host.toy_job("--api-key", "s3cr3t-value"), env={"HF_TOKEN": "hidden-value"})
    pids = job.ready()
    os.kill(pids[1], signal.SIGKILL)
    job.wait()
    with_daemon = host.ask("why", pids[1])
    daemon.process.terminate()
    daemon.wait()

    assert host.ask("why", pids[1]) == with_daemon
    assert with_daemon["job"]["command"].endswith("--api-key '***'")
    assert all(
        stat.S_IMODE(each.stat().st_mode) & 0o077 == 0
        for each in [host.state, *host.state.iterdir()]
    )
    evidence = str(host.stored_evidence(with_daemon["job"]["id"]))
    assert "rank.py" in evidence
    assert "s3cr3t-value" not in evidence
    assert "hidden-value" not in evidence


def in_pid_namespace(*command):
    return ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *command]


def test_job_in_a_pid_namespace_is_found_by_either_pid(host):
    host.start_daemon()
    job = host.start(*in_pid_namespace(*host.toy_job()))
    inner = job.ready()[1]
    (outer,) = [row["pid"] for row in host.ask("ps") if row["rank"] == 1]
    os.kill(outer, signal.SIGKILL)
    job.wait()
    for pid in (inner, outer):
        found = subject(host.ask("why", pid))
        assert (found["pid"], found["ns_pid"], found["cause"]) == (
            outer,
            inner,
            "killed_by_process",
        )


def test_run_inside_a_pid_namespace_uses_its_pids(host):
    command = ["rankwatch", "run", "--report", host.report_file, "--"]
    job = host.start(*in_pid_namespace(*command, *host.toy_job("segfault", "--steps", 1, ranks=1)))
    (pid,) = job.ready(1).values()
    report = host.report(job)
    assert root_cause(report, "segfault", pid)["ns_pid"] == pid
    assert launcher(report)["pid"] == job.launcher


def test_reused_pid_gives_the_newest_match_and_lists_the_other(host):
    host.start_daemon()
    with_pid_500 = "echo 499 > /proc/sys/kernel/ns_last_pid; RANK=0 WORLD_SIZE=1"
    script = f"{with_pid_500} python -c 'exit(3)'; {with_pid_500} python -c 'exit(4)'; true"
    host.run(*in_pid_namespace("sh", "-c", script))
    newest = host.ask("why", 500)
    (other,) = newest["other_matches"]
    older = host.ask("why", "--job", other["job"])
    assert (subject(newest)["exit"]["code"], older["root_cause"]["exit"]["code"]) == (4, 3)


def test_every_one_of_a_prime_number_of_ranks_is_accounted_for(host):
    host.start_daemon()
    host.run(
        *host.job("launch"), 101, "sh", "-c", "kill -9 $$", env={"NO_TEARDOWN": "1"}, check=False
    )
    findings = host.ask("why")["findings"]
    killed = [each["rank"] for each in findings if each["cause"] == "killed_by_process"]
    assert sorted(killed) == list(range(101))


def test_commands_that_only_inherited_rank_variables_are_no_jobs(host):
    host.start_daemon()
    exported = {"RANK": "0", "WORLD_SIZE": "1"}
    for _ in range(100):
        host.run("grep", "-q", "absent", "/dev/null", env=exported, check=False)
    assert host.ask("jobs") == []


def test_run_finds_the_job_inside_its_script_after_a_restart(host):
    daemon = host.start_daemon()
    job = host.watch("bash", "-c", '"$@"; exit $?', "bash", *host.toy_job())
    pids = job.ready()
    daemon.process.terminate()
    daemon.wait()
    host.start_daemon()
    os.kill(pids[1], signal.SIGKILL)
    root_cause(host.report(job), "killed_by_process", pids[1])


def test_repeated_death_is_counted_although_the_output_folder_differs(host):
    for run in range(3):
        job = host.watch(*host.toy_job("--output_dir", f"out/{run}"))
        os.kill(job.ready()[1], signal.SIGKILL)
        root = host.report(job)["root_cause"]
    assert root["recurrence"]["count"] == 3
    assert "died this way 3 times" in job.stderr
    assert [each["cause"] for each in host.ask("events")] == ["killed_by_process"] * 3


def test_large_modules_that_it_does_not_need_are_not_in_the_daemon(host):
    host.configure(stall_seconds=7)
    large = {"tomllib", "charset_normalizer", "shutil", "tempfile"}
    tell = f"lambda *_: print('loaded', {large} & set(sys.modules), flush=True)"
    daemon = host.start_daemon(altered_by=f"import signal; signal.signal(signal.SIGUSR2, {tell})")
    daemon.process.send_signal(signal.SIGUSR2)
    assert daemon.await_line("loaded") == "loaded set()\n"
