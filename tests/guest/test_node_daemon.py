"""The system-wide daemon, with several users."""

import pytest

from support.reports import functions, rank, root_cause


@pytest.mark.parametrize(("signal", "cause"), [("KILL", "killed_by_process"), ("USR1", "segfault")])
def test_unwrapped_job_of_any_user_is_explained(guest, signal, cause):
    job = guest.start(*guest.toy_job("segfault", "--faulthandler", "--hold", 50), user="alice")
    victim = job.ready()[1]
    guest.run("/bin/kill", f"-{signal}", victim, user="alice")
    job.wait()
    report = guest.ask("why", user="alice")
    root = root_cause(report, cause, victim)
    assert report["job"]["user"] == "alice"
    assert root["memory"]["anon"] > 50 << 20
    if cause == "segfault":
        assert (root["fault"]["address"], root["fault"]["access"]) == (0xDEAD0, "read")
        assert root["fault"]["module"] == "/usr/lib/x86_64-linux-gnu/libc.so.6"
        assert functions(root) == ["string_at", "segfault", "<module>"]
    else:
        assert (root["sender"]["exe"], root["sender"]["user"]) == ("/usr/bin/kill", "alice")
        assert root["sender"]["unit"].startswith("session-")


def test_first_to_hang_up_is_blamed(guest):
    job = guest.start(*guest.toy_job("leave_slowly"))
    victim = job.ready()[1]
    guest.run("kill", "-USR1", victim)
    job.wait()
    report = guest.ask("why", victim)
    root_cause(report, "unknown", victim)
    assert rank(report, 0)["cause"] == "peer_lost"


def test_users_see_their_own_jobs_and_little_of_other_users_processes(guest):
    # Other tests leave jobs of bob's in this guest.
    guest.run("useradd", "--create-home", "eve")
    job = guest.start("rankwatch", "run", "--", *guest.toy_job(), user="alice")
    victim = job.ready()[1]
    assert guest.ask("ps", user="eve") == []
    assert victim in [row["pid"] for row in guest.ask("ps")]
    guest.run("sh", "-c", f"kill -9 {victim}", "root-only-text")
    job.wait()

    sender = guest.ask("why", victim)["root_cause"]["sender"]
    assert "root-only-text" in sender["cmdline"]
    report = guest.ask("why", victim, user="alice")
    hidden = {"exe": None, "cmdline": None, "unit": None, "ancestors": []}
    assert report["root_cause"]["sender"] == sender | hidden
    assert "root-only-text" not in f"{report}{job.stderr}"
    assert f"killed by sh (pid {sender['pid']}, user root)" in job.stderr

    for question in ([victim], ["--job", report["job"]["id"]], []):
        assert guest.run("rankwatch", "why", *question, user="eve", check=False).returncode == 1
    assert guest.ask("jobs", user="eve") == []
    assert guest.run("cat", "/var/lib/rankwatch/rankwatch.db", user="alice", check=False).returncode


def test_run_without_root_or_daemon_gives_a_thinner_answer(guest):
    alone = {"user": "alice", "env": {"RANKWATCH_SOCKET": "/run/none"}}
    job = guest.start("rankwatch", "run", "--", *guest.job("rank"), **alone)
    (victim,) = job.ready(1).values()
    guest.run("kill", "-9", victim)
    job.wait()
    report = guest.ask("why", **alone)
    root = root_cause(report, "unknown", victim)
    assert (report["tier"], root["exit"]["signal"]) == ("procfs", "SIGKILL")
    assert "it needs root" in root["missing"][0]
    assert "not from the kernel's OOM killer" in job.stderr
