"""Placement gives each rank a cgroup, and changes nothing else."""

import itertools

import pytest

from rankwatch.model.placement import home_of
from support.reports import MIB, launcher, rank, root_cause

ROOT = "/sys/fs/cgroup"
serial = itertools.count()


class Home:
    """A job of alice's in a login session, in a scope of her manager, or in a system service."""

    def __init__(self, guest, kind):
        self.guest, self.kind = guest, kind
        self.unit = f"home{next(serial)}.{'service' if kind == 'service' else 'scope'}"
        self.jobs = []

    def start(self, *command, properties=(), env=None):
        options = [
            "--quiet",
            "--collect",
            f"--unit={self.unit}",
            *(f"-p{each}" for each in properties),
        ]
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        command = ["env", "PATH=/opt/rankwatch/bin:/usr/bin", *variables, *command]
        if self.kind == "service":
            wrapper = ["systemd-run", *options, "--pipe", "--wait", "--uid=alice"]
            job = self.guest.start(*wrapper, *command)
        elif self.kind == "user scope":
            job = self.guest.start(
                "systemd-run", "--user", "--scope", *options, *command, user="alice"
            )
        else:
            job = self.guest.start(*command, user="alice", own_session=True)
        self.jobs.append(job)
        return job

    def start_placed(self, *options, before=(), **settings):
        job = self.start(*before, *self.guest.toy_job(*options), **settings)
        pids = job.ready()
        self.await_placed(pids)
        return job, pids

    def await_placed(self, pids):
        # First, or `close` would wait for ever after a failure.
        self.path = home_of(self.guest.cgroup_of(pids[0]))
        self.unit = self.path.rpartition("/")[2]
        tests = (f"grep -q rank-{number}$ /proc/{pid}/cgroup" for number, pid in pids.items())
        try:
            self.guest.await_true(" && ".join(tests))
        except AssertionError:
            pytest.fail(f"not placed: {[row['placement'] for row in self.guest.ask('ps')]}")

    def systemctl(self, *arguments, **options):
        if self.kind == "user scope":
            return self.guest.run("systemctl", "--user", *arguments, user="alice", **options)
        return self.guest.run("systemctl", *arguments, **options)

    def await_gone(self):
        self.guest.await_true(f"test ! -e {ROOT}{self.path}")

    def close(self):
        self.systemctl("kill", "--signal=KILL", self.unit, check=False)
        for job in self.jobs:
            job.wait()


HOMES = ["session", "user scope", "service"]
IN_CI = pytest.mark.ci_kernel("6.12")


@pytest.fixture(params=HOMES)
def home(request, guest):
    made = Home(guest, request.param)
    yield made
    made.close()


def alive(guest, *pids):
    listed = guest.run("ps", "-o", "pid=,stat=", "-p", ",".join(map(str, pids)), check=False).stdout
    return {int(line.split()[0]) for line in listed.splitlines() if "Z" not in line}


def test_tree_survives_reloads_and_is_then_put_back(guest, home):
    twice = ["bash", "-c", '"$@" & "$@"; wait; exec sleep 600', "bash"]
    job = home.start(*twice, *guest.toy_job("--worker", "optional", "--hold", 20))
    job.expect("ready", 4)
    ranks = [each for each in job.events if each["event"] == "ready"]
    home.await_placed({each["rank"]: each["pid"] for each in ranks})
    guest.await_true(" && ".join(f"grep -q rank- /proc/{each['worker']}/cgroup" for each in ranks))

    def tree():
        return guest.shell(
            f"cd {ROOT}{home.path}; grep -r . --include=cgroup.{{procs,subtree_control}}"
            " --include=memory.{max,high,oom.group} | sort"
        )

    before = tree()
    rows = [row for row in guest.ask("ps") if row["role"] == "rank"]
    assert len({row["job"] for row in rows}) == 2
    for row in rows:
        worker = next(each["worker"] for each in ranks if each["pid"] == row["pid"])
        cgroup = f"job-{row['job']}.slice/rank-{row['rank']}"
        assert row["placement"] == {
            "placed": True,
            "reason": None,
            "cgroup": f"{home.path}/{cgroup}",
        }
        assert f"{cgroup}/cgroup.procs:{worker}" in before
    assert {line.split(":")[1] for line in before.splitlines() if "memory." in line} == {"max", "0"}

    home.systemctl("daemon-reload")
    guest.shell("systemctl daemon-reload; systemctl restart rankwatch")
    assert tree() == before
    assert [row["placement"] for row in guest.ask("ps") if row["role"] == "rank"] == [
        row["placement"] for row in rows
    ]

    guest.run("kill", "-9", rows[0]["pid"])
    guest.await_true(f"test ! -e {ROOT}{home.path}/job-{rows[0]['job']}.slice")
    assert alive(guest, rows[-1]["pid"]) == {rows[-1]["pid"]}
    guest.run("kill", "-9", rows[-1]["pid"])
    guest.await_true(f'test -z "$(find {ROOT}{home.path} -mindepth 1 -type d)"')
    assert guest.shell(f"cat {ROOT}{home.path}/cgroup.subtree_control") == ""
    assert "sleep" in guest.shell(f"ps -o comm= -p $(paste -sd, {ROOT}{home.path}/cgroup.procs)")


@pytest.mark.parametrize("home", [pytest.param(HOMES[0], marks=IN_CI), *HOMES[1:]], indirect=True)
def test_limits_and_device_rules_still_bind(guest, home):
    job, pids = home.start_placed("try_limits")
    guest.run("kill", "-USR1", pids[1])
    free = job.expect("limits")[1]
    assert (free["processes"], free["device"], free["cpus"]) == (40, True, 2)

    home.systemctl("set-property", "--runtime", home.unit, "TasksMax=20")
    # A user's manager can set neither of these, so they go on the unit above it.
    above = "user@1000.service" if home.kind == "user scope" else home.unit
    guest.run(
        "systemctl", "set-property", "--runtime", above, "DevicePolicy=closed", "AllowedCPUs=0"
    )
    guest.run("kill", "-USR1", pids[1])
    bound = job.expect("limits", 2)[1]
    guest.run(
        "systemctl", "set-property", "--runtime", above, "DevicePolicy=auto", "AllowedCPUs=0-1"
    )
    assert (10 < bound["processes"] < 20, bound["device"], bound["cpus"]) == (True, False, 1)


def test_memory_limit_and_oom_policy_still_bind(guest, home):
    stops = home.kind != "session"  # sessions have OOMPolicy=continue
    job, pids = home.start_placed(
        "allocate", "--wait-to-be-stopped", properties=["OOMPolicy=stop"], env={"NO_TEARDOWN": 1}
    )
    home.systemctl("set-property", "--runtime", home.unit, "MemoryMax=150M")
    guest.run("kill", "-USR1", pids[1])
    guest.await_true(f"test ! -e /proc/{pids[1]}")
    root = root_cause(guest.ask("why", pids[1]), "oom_cgroup", pids[1])
    assert (root["memory"]["limit"], root["memory"]["limit_cgroup"]) == (150 * MIB, home.path)
    if stops:
        home.await_gone()
    assert alive(guest, pids[0], job.launcher) == (set() if stops else {pids[0], job.launcher})


@pytest.mark.parametrize(
    ("home", "verb"),
    [
        pytest.param(home, verb, marks=IN_CI if (home, verb) == ("user scope", "stop") else ())
        for home in HOMES
        for verb in ("stop", "kill")
    ],
    indirect=["home"],
)
def test_ranks_outlive_their_launcher_and_end_with_their_unit(guest, home, verb):
    stay = ["bash", "-c", '"$@"; exec sleep 600', "bash"]
    job, pids = home.start_placed("--wait-to-be-stopped", before=stay)
    if verb == "kill":
        guest.run("kill", "-9", job.launcher)
        guest.await_true(f"test ! -e /proc/{job.launcher}")
        assert guest.ask("why", job.launcher)["final"] is False
        assert alive(guest, *pids.values()) == set(pids.values())
    home.systemctl(verb, home.unit)
    home.await_gone()
    assert alive(guest, *pids.values()) == set()
    report = guest.ask("why", pids[0])
    assert rank(report, 0)["cause"] in ("service_stop", "launcher_teardown")
    if verb == "stop":
        assert home.unit in root_cause(report, "service_stop", launcher(report)["pid"])["summary"]


@pytest.mark.parametrize("kill_user_processes", ["no", "yes"])
def test_logout_ends_what_it_ended_before(guest, kill_user_processes):
    def configure(value):
        guest.shell(
            "mkdir -p /run/systemd/logind.conf.d; cd /run/systemd/logind.conf.d;"
            rf"printf '[Login]\nKillUserProcesses={value}\n' > tests.conf;"
            "systemctl restart systemd-logind"
        )

    configure(kill_user_processes)
    home = Home(guest, "session")
    job, pids = home.start_placed("--wait-to-be-stopped")
    job.process.terminate()  # the ssh client
    if kill_user_processes == "yes":
        home.await_gone()
        configure("no")
        assert "login session" in guest.ask("why", pids[0])["root_cause"]["summary"]
    else:
        guest.await_true(f"systemctl show -p SubState {home.unit} | grep -q abandoned")
        assert alive(guest, *pids.values()) == set(pids.values())
        guest.run("kill", "-9", pids[0])
        home.await_gone()


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("ExecStop=/bin/touch /tmp/stopped", "more commands to run (ExecStop=)"),
        ("Delegate=yes", "is delegated"),
        ("MemoryMax=1G", "sets memory.max"),
        ("CPUQuota=150%", "sets cpu.max"),
        ("KillMode=process", "KillMode"),
    ],
)
def test_rank_that_stays_says_why(guest, setting, reason):
    home = Home(guest, "service")
    pids = home.start(*guest.toy_job(), properties=[setting]).ready()
    guest.await_true(f"rankwatch ps | tr -s ' \\n' ' ' | grep -qF '{reason}'")
    assert guest.cgroup_of(pids[0]) == f"/system.slice/{home.unit}"
    home.systemctl("stop", home.unit)
    guest.run("kill", "-9", pids[0], check=False)  # KillMode=process spares it
    home.close()
    finding = rank(guest.ask("why", pids[0]), 0)
    assert (finding["placement"]["placed"], finding["memory"]["cgroup"]["shared"]) == (False, True)
    assert reason in finding["placement"]["reason"]
    if setting.startswith("ExecStop"):
        guest.run("rm", "/tmp/stopped")


@pytest.mark.ci_kernel("6.12")
def test_rank_that_moves_itself_keeps_its_new_limit(guest):
    own_scope = ["systemd-run", "--scope", "--quiet", "--collect", "-pMemoryMax=300M"]
    job = guest.start(*guest.job("launch"), 2, *own_scope, *guest.job("rank"))
    pids = job.ready()
    guest.await_true("rankwatch ps | tr -s ' \\n' ' ' | grep -q 'sets memory.max'")
    for pid in pids.values():
        assert guest.shell(f"cat {ROOT}{guest.cgroup_of(pid)}/memory.max") == str(300 * MIB)
    guest.run("kill", "-9", pids[0])
    job.wait()


def test_service_restarts_and_what_ended_while_the_daemon_was_down_is_cleared(guest):
    home = Home(guest, "service")
    stay = ["bash", "-c", '"$@"; exec sleep 600', "bash"]
    job, _ = home.start_placed(before=stay)
    guest.run("systemctl", "restart", home.unit)
    pids = job.ready(4)
    home.await_placed(pids)
    guest.shell(f"systemctl stop rankwatch; kill -9 {pids[0]}")
    guest.await_true(f"test ! -e /proc/{pids[1]}")
    guest.run("systemctl", "start", "rankwatch")
    guest.await_true(f'test -z "$(find {ROOT}{home.path} -mindepth 1 -type d)"')
    home.close()
