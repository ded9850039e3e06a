"""The installed unit."""

import json

import pytest

from support.catalogue import reset_node
from support.reports import one_screen, root_cause

UNIT = "/etc/systemd/system/rankwatch.service"
SETTINGS = "/etc/rankwatch/config.toml"


def main_pid(guest):
    return int(guest.shell("systemctl show --value -p MainPID rankwatch"))


def kill_a_rank(guest, **settings):
    job = guest.start(*guest.toy_job(), **settings)
    victim = job.ready()[1]
    guest.run("kill", "-9", victim)
    job.wait()
    return victim


@pytest.mark.ci_kernel("6.1")
def test_it_is_isolated_locked_and_safe_from_the_oom_killer(guest):
    pid = main_pid(guest)
    status = dict(
        line.split(":", 1) for line in guest.shell(f"cat /proc/{pid}/status").splitlines()
    )
    kill, modules, raw_io = 1 << 5, 1 << 16, 1 << 17
    assert int(status["CapBnd"], 16) & (kill | modules | raw_io) == 0
    assert guest.run(
        "nsenter", "-mt", pid, "test", "-w", "/proc/sys/vm/swappiness", check=False
    ).returncode
    assert int(status["VmLck"].split()[0]) >= int(status["VmRSS"].split()[0]) * 0.8
    assert guest.shell(f"cat /proc/{pid}/oom_score_adj") == "-1000"
    assert guest.shell(f"ps -o args= {pid}") == "/opt/rankwatch/bin/python -I -m rankwatch daemon"
    assert guest.run("systemd-analyze", "verify", UNIT).stderr == ""


@pytest.mark.ci_kernel("6.1")
def test_verdict_goes_to_the_journal_once(guest):
    victim = kill_a_rank(guest, user="alice")
    guest.await_true(f"journalctl -q RANKWATCH_PID={victim} | grep -q .")
    (entry,) = guest.journal(f"RANKWATCH_PID={victim}", "--boot")
    fields = [
        entry[f"RANKWATCH_{name}"] for name in ("CAUSE", "RANK", "USER", "SIGNAL", "SENDER_UID")
    ]
    assert fields == ["killed_by_process", "1", "alice", "SIGKILL", "0"]
    assert f"Rank 1 (pid {victim}) was killed by kill" in entry["MESSAGE"]


def test_it_feeds_the_watchdog_and_comes_back_after_a_crash(guest):
    fed = "systemctl show --value -p WatchdogTimestampMonotonic rankwatch"
    guest.await_true(f"test $({fed}) -gt {guest.shell(fed)}")
    pid = main_pid(guest)
    guest.run("kill", "-9", pid)
    guest.await_true(f"test ! -e /proc/{pid} && systemctl -q is-active rankwatch")
    assert "status=9/KILL" in guest.new_service_log()
    victim = kill_a_rank(guest)
    root_cause(guest.ask("why", victim), "killed_by_process", victim)


def test_settings_turn_placement_off(guest):
    guest.shell(
        "mkdir -p /etc/rankwatch;"
        r"printf '\xef\xbb\xbfplacement = false\r\n' > /etc/rankwatch/config.toml"
    )
    try:
        guest.run("systemctl", "restart", "rankwatch")
        root = guest.ask("why", kill_a_rank(guest))["root_cause"]
    finally:
        guest.shell("rm -r /etc/rankwatch; systemctl restart rankwatch")
    assert root["placement"]["reason"] == "placement is off in the settings"
    assert root["memory"]["cgroup"]["path"].endswith(".scope")


def test_install_refuses_code_that_a_user_can_change(guest):
    before = guest.shell(f"cat {UNIT}")
    guest.shell("cp -r /opt/rankwatch /opt/copy")
    module = "/opt/copy/lib/python3.11/site-packages/msgpack/ext.py"
    for path, change, undo in [
        (module, "chown alice", "chown root"),
        ("/opt/copy", "chmod o+w", "chmod o-w"),
    ]:
        guest.shell(f"{change} {path}")
        refused = guest.run("/opt/copy/bin/python", "-m", "rankwatch", "install", check=False)
        guest.shell(f"{undo} {path}")
        assert refused.returncode == 2
        assert path in refused.stderr
        assert "sudo /usr/bin/python3 -m venv /opt/rankwatch" in refused.stderr
    guest.shell("rm -r /opt/copy")
    assert "needs root" in guest.run("rankwatch", "install", user="alice", check=False).stderr
    assert guest.shell(f"cat {UNIT}") == before


def test_uninstall_undoes_it_and_nothing_reloads_the_manager(guest):
    def reloads():
        return guest.shell("journalctl -q _PID=1 | grep -c 'Reloading\\.$' || true")

    before = reloads()
    job = guest.start(*guest.scope("docker-" + "ab" * 32), "sleep", "600")
    placed = guest.start(*guest.toy_job(), user="alice")
    pid = placed.ready()[1]
    guest.await_true(f"grep -q rank-1 /proc/{pid}/cgroup")

    guest.run("rankwatch", "uninstall")
    assert guest.cgroup_of(pid).endswith(".scope")
    assert (
        guest.shell("find /etc /run/rankwatch /usr/local -name 'rankwatch*' 2>/dev/null || true")
        == ""
    )
    assert guest.run("pgrep", "-f", "rankwatch daemon$", check=False).stdout == ""

    command = guest.run("rankwatch", "install").stdout.splitlines()[-1].strip()
    assert command == "systemctl enable --now --no-reload rankwatch"
    guest.shell(f"{command}; kill -9 {pid}; systemctl stop docker-*.scope")
    placed.wait(), job.wait()
    root_cause(guest.ask("why", pid), "killed_by_process", pid)
    assert reloads() == before


@pytest.mark.slow
def test_it_survives_a_reboot_with_its_records(guest):
    job = guest.ask("why", kill_a_rank(guest))["job"]["id"]
    guest.reboot()
    guest.await_true("systemctl -q is-active rankwatch")
    assert guest.ask("why", "--job", job)["root_cause"]["cause"] == "killed_by_process"
    victim = kill_a_rank(guest)
    assert guest.ask("why", victim)["tier"] == "libbpf"


@pytest.mark.slow
@pytest.mark.ci_kernel("6.1")
def test_job_that_goes_down_with_the_node(guest):
    earlier = guest.ask("why", kill_a_rank(guest))["job"]["id"]
    job = guest.start(*guest.toy_job("--hold", 30))
    pids = job.ready()
    job_id = guest.ask("why", pids[1])["job"]["id"]
    launcher = reset_node(guest, job, pids)
    report = guest.ask("why", "--job", job_id)
    root_cause(report, "node_restart", launcher)
    assert [each["cause"] for each in report["findings"]] == ["node_restart"] * 3
    assert (report["job"]["state"], report["root_cause"]["confidence"]) == ("failed", "inferred")
    assert "last seen running" in one_screen(guest, "--job", job_id)
    assert guest.ask("why", "--job", earlier)["root_cause"]["cause"] == "killed_by_process"


def test_on_event_runs_outside_the_sandbox(guest):
    """Inside it, the command could neither write there, nor signal a user's process."""
    hook = 'cat > /var/tmp/event; kill "${RANKWATCH_PIDS}"'
    guest.shell(f"mkdir -p /etc/rankwatch; cat > {SETTINGS} <<'END'\non_event = '{hook}'\nEND")
    try:
        guest.run("systemctl", "restart", "rankwatch")
        command = guest.toy_job("--wait-to-be-stopped")
        job = guest.start(*command, user="alice", env={"NO_TEARDOWN": "1"})
        victim = job.ready()[1]
        guest.run("kill", "-9", victim)
        job.wait()
    finally:
        guest.shell(f"rm {SETTINGS}; systemctl restart rankwatch")
    event = json.loads(guest.shell("cat /var/tmp/event"))
    assert (event["kind"], event["pid"], event["user"]) == ("death", victim, "alice")


def test_unit_allows_metrics_only_once_they_are_set(guest):
    settings = "metrics_port = 9465\nmetrics_file = '/var/metrics/rankwatch.prom'"
    guest.shell(f"mkdir -p /etc/rankwatch /var/metrics; cat > {SETTINGS} <<'END'\n{settings}\nEND")
    reinstall = "rankwatch install | grep '^    systemctl' | sh -e"
    scrape = r"exec 3<>/dev/tcp/127.0.0.1/9465; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
    try:
        guest.run("systemctl", "restart", "rankwatch")
        guest.await_true("journalctl -u rankwatch | grep -q 'write the metrics.*install` again'")
        assert "port 9465: Address family not supported" in guest.new_service_log()
        guest.shell(reinstall)
        guest.await_true("grep -q ^rankwatch_info /var/metrics/rankwatch.prom")
        assert 'tier="libbpf"' in guest.shell(scrape, user="alice")
    finally:
        guest.shell(f"rm -r {SETTINGS} /var/metrics; {reinstall}")
    assert "AF_INET" not in guest.shell(f"cat {UNIT}")
