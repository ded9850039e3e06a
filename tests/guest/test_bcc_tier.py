"""The service on a node without BTF. Each variant costs a compile, which emulated takes minutes."""

import re

import pytest

from support.catalogue import CATALOGUE
from support.reports import MIB, functions, one_screen, rank, root_cause

# The guest has the headers of this kernel only.
pytestmark = pytest.mark.only_kernel("6.1")

DROP_IN = "/run/systemd/system/rankwatch.service.d/bcc.conf"
WITHOUT_BTF = "InaccessiblePaths=/sys/kernel/btf"
VARIANTS = {
    "perf buffer": "Environment=RANKWATCH_PERF_BUFFER=1",
    "ring buffer": "",
    "old verifier": "ExecStart=\nExecStart=/opt/rankwatch/bin/python -I /run/verifier.py daemon",
}
BASIC = {"killed_by_process: -9", "segfault: segfault", "python_exception: raise error"}
FROM_SYSTEM_CALLS = ("python_exception", "exit_status", "disk_full", "resource_limit")
ALONE = {"RANKWATCH_SOCKET": "/run/none", "RANKWATCH_STATE_DIR": "/tmp/bcc-tier"}
RESTART = "systemctl daemon-reload; systemctl restart rankwatch"


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name == "ring buffer" else pytest.mark.full)
        for name in VARIANTS
    ],
)
def chosen(request, guest):
    yield request.param
    guest.shell(f"rm -f {DROP_IN}; {RESTART}")


@pytest.fixture
def variant(guest, chosen):
    """Checked for each test, since a guest that has died is replaced by a fresh one."""
    if guest.run("test", "-e", DROP_IN, check=False).returncode:
        guest.shell(
            f"cp {guest.jobs}/old_verifier.py /run/verifier.py\n"  # jobs are ended after a test
            f"mkdir -p $(dirname {DROP_IN}); cat > {DROP_IN} <<END\n"
            f"[Service]\n{WITHOUT_BTF}\n{VARIANTS[chosen]}\nEND\n{RESTART}"
        )
    return chosen


@pytest.mark.ci_kernel("6.1")
def test_it_is_chosen_and_keeps_no_compiler(guest, variant):
    daemon = guest.shell("systemctl show --value -p MainPID rankwatch")
    log = guest.shell(f"journalctl -q _PID={daemon}")
    assert "(tier bcc)" in log
    dispensable = {"before_write", "after_call", "on_collective", "on_collective_in_batch"}
    refused = set(re.findall(r"refuses (\w+)", log))
    assert refused <= (dispensable if variant == "old verifier" else set())
    assert ("goes without" in log) == (variant == "old verifier")
    mapped = guest.shell(f"cat /proc/{daemon}/maps")
    assert not [each for each in ("libbcc", "libclang", "libLLVM", "libbpf") if each in mapped]
    assert ("[perf_event]" in mapped) == (variant != "ring buffer")
    assert guest.run("pgrep", "-f", "bcc/compiler[.]py", check=False).returncode == 1
    assert int(guest.shell(f"ps -o rss= {daemon}")) * 1024 < 50 * MIB


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(each, id=each.name)
        for each in CATALOGUE
        if each.name in BASIC
        or each.cause in ("abort", "bus_error", "disk_full", "exit_status", "cpu_limit")
        or each.kernel == "6.1"
    ],
)
def test_cause(guest, variant, scenario):
    if variant == "old verifier" and scenario.cause in FROM_SYSTEM_CALLS:
        pytest.skip("it may refuse the probe on system calls")
    _, _, culprit = scenario.play(guest, guest.toy_job)
    report = guest.ask("why", culprit)
    stack = root_cause(report, scenario.cause, culprit)["stack"]
    assert report["tier"] == "bcc"
    if variant != "old verifier" and scenario.cause != "exit_status":
        outermost = "_bootstrap" if scenario.cause == "abort" else "<module>"  # that is in a thread
        assert (stack[-1]["function"], stack[-1]["line"] > 0) == (outermost, True)
    assert scenario.says in one_screen(guest, culprit)


@pytest.mark.ci_kernel("6.1")
def test_oom_kill(guest, variant):
    job = guest.start(*guest.scope("compiled", "MemoryMax=200M"), *guest.toy_job("allocate"))
    victim = job.ready()[1]
    guest.run("kill", "-USR1", victim)
    job.wait()
    root = root_cause(guest.ask("why", victim), "oom_cgroup", victim)
    assert "was seen choosing" in root["basis"][0]  # the kprobe attached
    assert root["memory"]["limit"] == 200 * MIB
    assert root["memory"]["limit_cgroup"] == "/system.slice/compiled.scope"
    assert 100 * MIB < root["memory"]["anon"] <= 200 * MIB
    assert variant == "old verifier" or functions(root) == ["allocate", "<module>"]


def test_heartbeats(guest, variant):
    if variant == "old verifier":
        pytest.skip("it refuses the probe on collectives")
    folder = guest.shell("mktemp -d")
    command = guest.toy_job(program="nccl_calls")
    job = guest.start("env", "-C", folder, "NCCL_FOLDER=/opt/rankwatch", *command)
    pids = job.ready()
    order = "await_probes(); world = formed('id', 2, RANK); call('Reduce', world, 7 + RANK)"
    guest.shell(f'echo "{order}" | tee {folder}/orders-?')
    job.expect("done", 2)
    guest.run("kill", "-9", pids[0])
    job.wait()
    report = guest.ask("why", pids[0])
    assert [rank(report, each)["collective"]["count"] for each in (0, 1)] == [7, 8]


@pytest.mark.parametrize("chosen", ["perf buffer"], indirect=True)
def test_overflow_is_counted_and_survived(guest, variant):
    job = guest.start(*guest.toy_job())
    victim = job.ready()[1]
    storm = "import os\nfor _ in range(700): os.spawnl(os.P_WAIT, '/bin/true', 'x' * 4000)"
    guest.run("systemctl", "kill", "--signal=STOP", "rankwatch")
    try:
        guest.run("python", "-c", storm, env={"RANK": "0"})
    finally:
        guest.run("systemctl", "kill", "--signal=CONT", "rankwatch")
    guest.await_true("journalctl -q -u rankwatch -n 50 | grep -q 'events were lost'")
    guest.run("kill", "-9", victim)
    job.wait()
    assert root_cause(guest.ask("why", victim), "killed_by_process", victim)["sender"]


def refusal(guest, preparation, *wrapper):
    daemon = [*wrapper, "rankwatch", "daemon", "--under", 1, "--tier", "bcc"]
    script = f'{preparation}; exec "$@"'
    ended = guest.run("unshare", "-m", "sh", "-ec", script, "sh", *daemon, env=ALONE, check=False)
    assert ended.returncode == 2, ended.stderr
    return ended.stderr


@pytest.mark.parametrize(
    ("preparation", "wrapper", "says"),
    [
        ("mount -t tmpfs none /usr/src", [], "headers are not installed"),
        ("mount -t tmpfs none /usr/lib/python3/dist-packages", [], "bcc is not installed"),
        ("true", ["setpriv", "--bounding-set=-bpf,-perfmon,-sys_admin"], "it needs CAP_BPF"),
    ],
)
def test_missing_piece_is_named(guest, preparation, wrapper, says):
    assert says in refusal(guest, preparation, *wrapper)


def test_headers_of_another_build_are_not_believed(guest):
    other_build = (
        "file=/lib/modules/$(uname -r)/build/include/generated/autoconf.h;"
        "grep -v CONFIG_SCHEDSTATS $file > /tmp/autoconf.h; mount --bind /tmp/autoconf.h $file"
    )
    assert "do not match the running kernel" in refusal(guest, other_build)
