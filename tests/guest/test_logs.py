"""A real OOM kill that nothing watched, explained from the shell's line and the kernel log."""

from support.reports import MIB, root_cause


def test_oom_kill_while_the_service_was_stopped(guest):
    log = "/tmp/unwatched.log"
    script = ["bash", "-c", f'exec 2>{log}; "$@"; exit', "bash", *guest.job("rank"), "allocate"]
    guest.run("systemctl", "stop", "rankwatch")
    try:
        job = guest.start(
            *guest.scope("unwatched", "MemoryMax=200M"), *guest.job("launch"), 1, *script
        )
        victim = job.ready(1)[0]
        guest.run("kill", "-USR1", victim)
        job.wait()
        report = guest.ask("why", "--log", log)
    finally:
        guest.run("systemctl", "start", "rankwatch")
    root = root_cause(report, "oom_cgroup", victim)
    assert (report["tier"], root["confidence"]) == (None, "inferred")
    assert root["memory"]["anon"] > 100 * MIB
    # The line that names the cgroup is rate-limited.
    assert root["memory"]["limit_cgroup"] in ("/system.slice/unwatched.scope", None)
