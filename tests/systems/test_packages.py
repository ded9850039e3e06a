"""The deb, the rpm and the image, with the real dpkg, rpm and runc in the guest."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile

import pytest

from rankwatch import __version__
from support.guest_image import base_image
from support.managers import CONTAINER, in_container
from support.package_guest import FILES, PackageGuest, package_disk
from support.packages import package
from support.reports import functions, root_cause
from support.requirements import unavailable

pytestmark = pytest.mark.timeout(1800, func_only=True)

PYTHON = "/usr/lib/rankwatch/bin/python3.12"
CARRIED = "/usr/lib/rankwatch/lib/python3.12/site-packages/rankwatch/sources/bpf/lib/libbpf.so.1"
SETTINGS = "/etc/rankwatch/config.toml"
INSTALL = {
    "deb": f"apt-get install -qy {FILES}/rankwatch_*-{{}}_amd64.deb",
    "rpm": f"rpm --upgrade {FILES}/rankwatch-*-{{}}.x86_64.rpm",
}
REMOVE = {"deb": "apt-get purge -qy rankwatch", "rpm": "rpm --erase rankwatch"}


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    if os.geteuid() != 0 or not shutil.which("qemu-system-x86_64"):
        unavailable("the guest needs root and QEMU")
    folder = tmp_path_factory.mktemp("packages")
    files = [package(kind, revision=revision) for kind in INSTALL for revision in (1, 2)]
    disk = package_disk(folder, [*files, unpack_image(folder)])
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as sockets:
        machine = PackageGuest(base_image(), [disk], "6.12", sockets)
        try:
            machine.start_afresh()
            yield machine
        finally:
            machine.stop()
            shutil.rmtree(folder)


def unpack_image(folder):
    """Returns an archive of the bundle for runc, as umoci makes it from the image."""
    shutil.unpack_archive(package("image"), folder / "layout")
    image = f"--image={folder}/layout:{__version__}-1"
    subprocess.run(["umoci", "unpack", image, folder / "bundle"], check=True)
    return shutil.make_archive(folder / "bundle", "tar", folder / "bundle")


@pytest.fixture
def node(booted):
    """Each test begins without rankwatch, and whatever it did, the service has logged no error."""
    if booted.met_emulator_fault() or not booted.responds():
        booted.start_afresh()
    yield booted
    if booted.met_emulator_fault():  # an error here would keep the test from being repeated
        return
    log = booted.new_service_log()
    booted.run("pkill", "-KILL", "-f", f"{booted.jobs}/", check=False)
    booted.shell(
        f"dpkg --purge rankwatch; ! rpm -q rankwatch || {REMOVE['rpm']};"
        f"{FILES}/bin/rankwatch uninstall; systemctl daemon-reload;"
        "rm -rf /var/lib/rankwatch /etc/rankwatch /etc/systemd/system/rankwatch.*"
    )
    assert not re.search("Traceback|cannot|Failed with|Watchdog", log), log


@contextlib.contextmanager
def container_without_a_reload(node):
    container = node.start(*in_container(node, "sh", "-c", "echo up; exec sleep 3600"))
    container.read_line()
    before = node.reloads()
    try:
        yield
        assert node.reloads() == before
    finally:
        node.run("runc", "kill", CONTAINER, "KILL")
        container.wait()


def install(node, kind, revision=1):
    return node.shell(f"{INSTALL[kind].format(revision)} 2>&1")


def follow_advice(node, output):
    (command,) = re.findall(r"(?m)^    (systemctl .*?)\r?$", output)
    node.shell(command)
    return command


def start_job(node, unit):
    """Returns a job at the brink of its limit, and the rank that will overflow it."""
    limited = node.limited_slice(unit, "MemoryMax=200M")
    job = node.start(*limited, *node.toy_job("allocate"))
    return job, job.ready()[1]


def assert_oom_kill_is_explained(node, job, victim):
    node.run("kill", "-USR1", victim)
    job.wait()
    report = node.ask("why", victim)
    root = root_cause(report, "oom_cgroup", victim)
    assert (report["tier"], root["confidence"]) == ("libbpf", "observed")
    return report["job"]["id"]


def assert_selftest_passes(output):
    result = json.loads(output)
    assert {each["outcome"] for each in result["checks"]} == {"passed"}, output
    assert result["tier"] == "libbpf"


def assert_service_runs_the_package(node):
    """An interpreter that an upgrade has replaced would be marked as deleted."""
    pid = node.service("MainPID")
    assert node.shell(f"readlink /proc/{pid}/exe") == PYTHON
    assert node.shell(f"grep -o '/.*libbpf.*' /proc/{pid}/maps | sort -u") == CARRIED


@pytest.mark.parametrize("kind", INSTALL)
def test_install_upgrade_and_removal_beside_a_container(node, kind):
    with container_without_a_reload(node):
        assert "--no-reload" in follow_advice(node, install(node, kind))
        earlier = assert_oom_kill_is_explained(node, *start_job(node, "first"))

        node.shell(f"mkdir /etc/rankwatch; echo 'keep_days = 7' > {SETTINGS}")
        job, victim = start_job(node, "second")
        running = node.ask("why", victim)["job"]["id"]
        install(node, kind, revision=2)
        assert_service_runs_the_package(node)
        assert node.ask("why", "--job", earlier)["root_cause"]["cause"] == "oom_cgroup"
        assert assert_oom_kill_is_explained(node, job, victim) == running

        job, rank = start_job(node, "third")
        node.await_true(f"grep -q rank-1 /proc/{rank}/cgroup")
        node.shell(REMOVE[kind])
        assert node.cgroup_of(rank) == "/third.slice/in-third.scope"
        assert node.service("ActiveState") == "inactive"
        left = node.shell("find /etc /usr /var/lib -name 'rankwatch*' -prune").split()
        assert sorted(left) == ["/etc/rankwatch", "/var/lib/rankwatch"]
        node.run("kill", "-9", rank)
        job.wait()

        follow_advice(node, install(node, kind))
        assert node.ask("why", "--job", earlier)["root_cause"]["cause"] == "oom_cgroup"
        assert node.shell(f"cat {SETTINGS}") == "keep_days = 7"
        assert_selftest_passes(
            node.run("rankwatch", "selftest", "--slow", "--json", check=False).stdout
        )


@pytest.mark.parametrize("containers", [False, True], ids=["alone", "beside_a_container"])
def test_takes_over_from_511e607_while_a_job_runs(node, containers):
    node.shell(f"{FILES}/bin/rankwatch install; systemctl enable --now rankwatch")
    assert node.shell("rankwatch --version") == "rankwatch 0.1.0"
    earlier = assert_oom_kill_is_explained(node, *start_job(node, "before"))
    job, victim = start_job(node, "during")
    running, daemon = node.ask("why", victim)["job"]["id"], node.service("MainPID")

    if containers:
        with container_without_a_reload(node):
            output = install(node, "deb")
            assert "stays on the earlier release" in output
            assert node.service("MainPID") == daemon
            assert node.ask("why", victim)["job"]["id"] == running
        follow_advice(node, output)
    else:
        install(node, "deb")

    assert_service_runs_the_package(node)
    assert node.shell("/usr/local/bin/rankwatch --version") == f"rankwatch {__version__}"
    enabling = node.shell("readlink -e /etc/systemd/system/*.wants/rankwatch.service")
    assert enabling == "/usr/lib/systemd/system/rankwatch.service"
    assert node.ask("why", "--job", earlier)["root_cause"]["cause"] == "oom_cgroup"
    assert assert_oom_kill_is_explained(node, job, victim) == running
    if not containers:
        assert_selftest_passes(
            node.run("rankwatch", "selftest", "--slow", "--json", check=False).stdout
        )


def test_image_under_runc(node):
    """With what docs/installing.md gives the container."""
    bundle = "/var/tmp/image"
    node.shell(f"mkdir -p {bundle} /run/rankwatch; tar -xf {FILES}/bundle.tar -C {bundle}")
    config = json.loads(node.shell(f"cat {bundle}/config.json"))
    assert config["process"]["args"] == ["/usr/bin/rankwatch", "daemon"]
    names = ["BPF", "PERFMON", "SYS_ADMIN", "SYS_PTRACE", "DAC_OVERRIDE", "SYSLOG", "CHOWN"]
    granted = [f"CAP_{name}" for name in (*names, "SETUID", "SETGID", "NET_ADMIN", "KILL")]
    sets = dict.fromkeys(["bounding", "effective", "permitted"], granted)
    config["process"] |= {"terminal": False, "capabilities": sets}
    config["linux"] = {"namespaces": [{"type": "mount"}, {"type": "uts"}]}
    config["mounts"] = [{"destination": "/proc", "type": "proc"}] + [
        {"destination": each, "source": each, "options": ["rbind"]}
        for each in ("/dev", "/sys", "/run/rankwatch")
    ]

    def command(*arguments):
        config["process"]["args"][1:] = arguments
        node.shell(f"echo {shlex.quote(json.dumps(config))} > {bundle}/config.json")
        return ["runc", "run", "--bundle", bundle, "image"]

    daemon = node.start(*command("daemon"), stderr=subprocess.STDOUT)
    try:
        daemon.await_line("listening on")
        job = node.start(*node.scope("limited", "MemoryMax=200M"), *node.toy_job("allocate"))
        assert_oom_kill_is_explained(node, job, job.ready()[1])
    finally:
        node.run("runc", "kill", "image")
    assert daemon.wait() == 0
    assert_selftest_passes(node.run(*command("selftest", "--slow", "--json"), check=False).stdout)


def test_upgrade_and_the_settings(node):
    assert follow_advice(node, install(node, "deb")) == "systemctl enable --now rankwatch"
    daemon = node.service("MainPID")
    node.shell(f"mkdir /etc/rankwatch; echo 'metrics_port = soon' > {SETTINGS}")
    assert f"{SETTINGS}" in install(node, "deb", revision=2)
    assert node.service("MainPID") == daemon

    node.shell(f"echo 'metrics_port = 9465' > {SETTINGS}; dpkg -i {FILES}/rankwatch_*-2_amd64.deb")
    scrape = r"exec 3<>/dev/tcp/127.0.0.1/9465; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
    assert f'version="{__version__}"' in node.shell(scrape, user="alice")


def test_a_user_runs_it_with_the_jobs_own_python_settings(node):
    install(node, "deb")
    pieces = json.loads(node.run("rankwatch", "doctor", "--json", check=False).stdout)["pieces"]
    assert {"py-spy", "ClusterShell"} <= {each["name"] for each in pieces if each["present"]}

    node.shell("mkdir -p own; echo 'raise SystemExit(7)' > own/msgpack.py", user="alice")
    node.shell("printf 'import ctypes\\nctypes.string_at(0)' > crash.py", user="alice")
    run = ["rankwatch", "run", "--hook", "--report", "report", "--", "python3", "crash.py"]
    node.run(*run, user="alice", env={"PYTHONHOME": "/usr", "PYTHONPATH": "own"}, check=False)
    root = json.loads(node.shell("cat report", user="alice"))["root_cause"]
    assert (root["cause"], functions(root)) == ("segfault", ["string_at", "<module>"])


def test_debian_11s_libbpf_loads_every_probe_on_this_kernel(node):
    """As after `pip install` from a git URL, which brings no libbpf."""
    output, system = install(node, "deb"), "/usr/lib/x86_64-linux-gnu/libbpf.so.1"
    node.shell(f"rm {CARRIED}; mv {system} /var/tmp; tar -xf {FILES}/libbpf0.tar -C / ./usr/lib")
    try:
        follow_advice(node, output)
        assert "memfd:libbpf" in node.shell(f"cat /proc/{node.service('MainPID')}/maps")
        checkup = json.loads(node.run("rankwatch", "doctor", "--json", check=False).stdout)
        assert checkup["call_probes"] == "fexit"
        assert_oom_kill_is_explained(node, *start_job(node, "old"))
        assert_selftest_passes(
            node.run("rankwatch", "selftest", "--slow", "--json", check=False).stdout
        )
    finally:
        node.shell(f"mv /var/tmp/libbpf.so.1 {system}")
