"""`register()`, for a launcher that rankwatch does not know."""

import os
import signal

import pytest

import rankwatch
from support.reports import functions, launcher, one_screen, rank, root_cause

IN_A_SHELL = ["sh", "-c", '"$@"; exit $?', "sh"]


def command(host, *options, wrapper=()):
    return [*host.job("own_launcher"), *wrapper, *host.job("rank"), *options]


def registered(job, count=1):
    return job.expect("registered", count)[-1]


def ready(job, count=2):
    job.expect("ready", count)
    return [each for each in job.events if each["event"] == "ready"][-2:]


@pytest.mark.usefixtures("ebpf")
@pytest.mark.parametrize("under_run", [False, True])
def test_ranks_get_stacks_output_and_a_teardown(host, under_run):
    if not under_run:
        host.start_daemon()
    job = (host.watch if under_run else host.start)(*command(host, "raise_error"))
    ready(job)
    told = registered(job)
    first, second = told["pids"]
    os.kill(second, signal.SIGUSR1)
    asked = job.expect("asked")[-1]
    assert (asked["cause"], asked["final"]) == ("python_exception", False)
    job.wait()

    report = host.report(job) if under_run else host.ask("why", second)
    described = [report["job"][key] for key in ("id", "launcher", "world_size", "name")]
    assert described == [told["jobs"][0], "registered", 4, "sweep-7"]
    root = root_cause(report, "python_exception", second)
    assert (root["rank"], root["local_rank"], functions(root)[0]) == (3, 1, "raise_error")
    assert root["exception"]["type"] in root["output"][-1]
    stopped = rank(report, 2)
    assert (stopped["pid"], stopped["cause"]) == (first, "launcher_teardown")
    assert (stopped["caused_by"], functions(stopped)[-1]) == (root["id"], "<module>")
    assert launcher(report)["pid"] == told["pid"]
    assert [each["id"] for each in host.ask("jobs")] == told["jobs"][:1]
    assert f"Rank 3 (pid {second}) raised" in one_screen(host)


@pytest.mark.parametrize("tier", ["libbpf", "procfs"])
def test_late_registration_takes_wrappers_and_workers_along(host, tier, request):
    if tier == "libbpf":
        request.getfixturevalue("ebpf")
    # Variables that it merely inherits, as under srun.
    variables = {"LATE": "1", "SLURM_JOB_ID": "77"}
    job = host.watch(
        *command(host, "--worker", "needed", wrapper=IN_A_SHELL), tier=tier, env=variables
    )
    interpreters = ready(job)
    os.kill(job.pid, signal.SIGUSR1)
    registered(job)
    worker = interpreters[0]["worker"]
    os.kill(worker, signal.SIGKILL)
    report = host.report(job)
    root = report["root_cause"]
    assert (report["tier"], report["job"]["slurm_job"]) == (tier, "77")
    assert root["rank"] in (2, 3)
    assert rank(report, root["rank"])["pid"] == interpreters[0]["pid"]
    if tier == "libbpf":  # the other may find the worker already reaped
        root_cause(report, "killed_by_process", worker)


@pytest.mark.full
def test_restarts_are_attempts_of_one_job_without_ebpf(host):
    host.start_daemon("--tier", "procfs")
    job = host.start(*command(host), env={"ATTEMPTS": "2"})
    for count in (1, 2):
        ready(job, 2 * count)
        victim = registered(job, count)["pids"][0]
        os.kill(victim, signal.SIGKILL)
    job.wait()
    report = host.ask("why", victim)
    assert (report["root_cause"]["pid"], report["root_cause"]["attempt"]) == (victim, 1)
    assert [rank(report, 2, each)["exit"]["signal"] for each in (0, 1)] == ["SIGKILL"] * 2
    assert len(host.ask("jobs")) == 1


def test_its_word_replaces_rank_variables_and_survives_a_restart(host):
    daemon = host.start_daemon()
    client = rankwatch.Client(host.socket)
    jobs = [host.start(*host.job("rank"), env={"RANK": "5", "WORLD_SIZE": "8"}) for _ in range(2)]
    jobs[0].ready(1)
    job = client.register(jobs[0].pid, 0, 2)
    daemon.process.terminate()
    daemon.wait()
    jobs[1].ready(1)
    host.start_daemon()
    assert client.register(jobs[1].pid, 1, 2) == job
    assert [(each.job, each.rank, each.pid) for each in client.ranks()] == [
        (job, None, os.getpid()),
        (job, 0, jobs[0].pid),
        (job, 1, jobs[1].pid),
    ]


def test_bad_registrations_are_refused_and_change_nothing(host):
    daemon = host.start_daemon()
    client = rankwatch.Client(host.socket)
    first, second, dead = (host.start("sleep", 600) for _ in range(3))
    dead.process.kill()
    os.waitid(os.P_PID, dead.pid, os.WEXITED | os.WNOWAIT)
    job = client.register(first.pid, 0, 2, attempt=1)
    assert client.register(first.pid, 0, 2, attempt=1) == job
    refusals = [
        ((os.getppid(), 1, 2), {}, "not a descendant"),
        ((os.getpid(), 1, 2), {}, "not a descendant"),
        ((-1, 1, 2), {}, "not a descendant"),
        ((daemon.pid, 1, 2), {}, "rankwatch itself"),
        ((dead.pid, 1, 2), {}, "already exited"),
        ((second.pid, 2, 2), {}, "rank must be from 0 to 1, not 2"),
        ((second.pid, 0, 0), {}, "world_size must be"),
        ((second.pid, "1", 2), {}, "rank: expected int"),
        ((second.process, 1, 2), {}, "takes plain numbers"),
        ((second.pid, 1, 2), {"local_rank": -1}, "local_rank must be"),
        ((second.pid, 1, 2), {"name": "\x1b[2J"}, "printable"),
        ((second.pid, 1, 2), {"name": "x" * 1_000_000}, "over the limit"),
        ((second.pid, 1, 2), {"attempt": 0}, "already at attempt 1"),
        ((second.pid, 0, 2), {"attempt": 1}, f"is running as pid {first.pid}"),
        ((second.pid, 1, 3), {"attempt": 1}, "has a world size of 2"),
        ((first.pid, 1, 2), {"attempt": 1}, f"already rank 0 of job {job}"),
    ]
    if os.geteuid() == 0:
        other = host.start("sleep", 600, user=65534, cwd="/")
        refusals.append(((other.pid, 1, 2), {}, "does not run as the caller's user"))
    for arguments, options, text in refusals:
        with pytest.raises((rankwatch.BadRequest, rankwatch.NotFound), match=text):
            client.register(*arguments, **options)
    assert [each.pid for each in client.ranks()] == [os.getpid(), first.pid]
    assert client.register(second.pid, 0, 1, name="another") != job


@pytest.mark.usefixtures("ebpf")
def test_launcher_in_a_pid_namespace_uses_its_own_pids(host):
    host.start_daemon()
    job = host.start("unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *command(host))
    ready(job)
    inner = registered(job)["pids"]
    rows = [each for each in host.ask("ps") if each["role"] == "rank"]
    assert [each["ns_pid"] for each in rows] == inner
    os.kill(rows[1]["pid"], signal.SIGKILL)
    assert job.expect("asked")[-1]["cause"] == "killed_by_process"


@pytest.mark.usefixtures("ebpf")
def test_kill_by_a_helper_of_the_launcher_promises_nothing_of_a_retry(host):
    host.start_daemon()
    client, victim = rankwatch.Client(host.socket), host.start("sleep", 600).pid
    client.register(victim, 0, 1)
    host.run("kill", "-9", victim)
    report = client.why(victim, wait=True)
    assert (report.root_cause.sender.comm, report.retry_can_help) == ("kill", None)
