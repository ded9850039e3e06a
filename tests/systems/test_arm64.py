"""Debian 13 on arm64 with pages of 16 KiB, from the deb."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

import pytest

from support.arm64_guest import Arm64Guest
from support.arm64_image import arm64_base
from support.arm64_programs import ARM64_COMPILER, RELEASES, pythons, torch_disk
from support.catalogue import CATALOGUE
from support.machine import CHECKOUT
from support.packages import package
from support.reports import MIB, functions, one_screen, rank, root_cause
from support.requirements import unavailable
from support.stand_in_work import work_source
from support.waiting import wait_until

pytestmark = pytest.mark.timeout(900, func_only=True)

TOOLS = ["qemu-system-aarch64", "mke2fs", "modprobe", "cpio", "xz", "ssh", "setpriv"]
TAG = 0x2A << 56
FAULTING = """
import ctypes, mmap, os, sys
from progress import report
faults = ctypes.CDLL("/opt/libfaults.so")
file = open("/tmp/weights.bin", "w+b")
file.truncate(8 * mmap.PAGESIZE)
mapped = mmap.mmap(file.fileno(), 4 * mmap.PAGESIZE, offset=4 * mmap.PAGESIZE)
start = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
file.truncate(5 * mmap.PAGESIZE)
report("ready", start=start)
function, address = input().split()
getattr(faults, function)(ctypes.c_void_p(int(address)))
"""
# The operation and the number are where PyTorch 2.13 has them on arm64.
WORK = work_source(op_at=132)


@pytest.fixture(scope="module")
def booted():
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        unavailable(f"the arm64 guest needs {', '.join(missing)}")
    if os.geteuid() != 0:
        unavailable("building the guest needs root")
    disks = {"pythons": pythons() / "pythons.img", "torch": torch_disk()}
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as folder:
        machine = Arm64Guest(arm64_base(), disks, package("deb", "arm64"), folder)
        try:
            machine.start_afresh()
            yield machine
        finally:
            machine.stop()


@pytest.fixture
def arm64(request, booted):
    """Whatever a test did, the service has logged no error and has not crashed."""
    if booted.met_emulator_fault() or not booted.responds():
        booted.start_afresh()
    booted.configure(**getattr(request, "param", {}))
    yield booted
    booted.run("pkill", "-KILL", "-f", f"{booted.jobs}/", check=False)
    log = booted.new_service_log()
    assert not re.search("Traceback|cannot|Failed with|Watchdog", log), log


def configured(*each):
    """Runs the test with each of these settings of the service."""
    names = [",".join(map(str, settings.values())) for settings in each]
    return pytest.mark.parametrize("arm64", each, indirect=True, ids=names)


def install_library(guest, source, *names):
    with tempfile.NamedTemporaryFile() as library:
        build = [*ARM64_COMPILER, "-O2", "-fomit-frame-pointer", "-mbranch-protection=standard"]
        build += ["-shared", "-fPIC", "-xc", "-", "-o", library.name]
        subprocess.run(build, input=source.encode(), check=True)
        with open(library.name, "rb") as built:
            guest.shell(f"cd /opt; tee {shlex.join(names)} >/dev/null", stdin=built)


def test_each_releases_headers_give_the_table_of_offsets(tmp_path):
    shutil.copytree(CHECKOUT / "scripts", tmp_path / "scripts")
    table = "rankwatch/sources/python/offsets.json"
    (tmp_path / table).parent.mkdir(parents=True)
    headers = [pythons() / release for release in RELEASES]
    subprocess.run(
        [sys.executable, tmp_path / "scripts/python_offsets.py", *headers],
        env=os.environ | {"CC": shlex.join(ARM64_COMPILER)},
        check=True,
    )
    assert (tmp_path / table).read_text() == (CHECKOUT / table).read_text()


def test_selftest_in_the_best_tier(arm64):
    assert arm64.shell("uname -m; getconf PAGESIZE").split() == ["aarch64", "16384"]
    result = json.loads(arm64.run("rankwatch", "selftest", "--slow", "--json", check=False).stdout)
    assert (result["tier"], {each["outcome"] for each in result["checks"]}) == (
        "libbpf",
        {"passed"},
    ), result
    assert arm64.ask("doctor")["call_probes"] == "fexit"


def test_oom_kill_has_the_kernels_figures(arm64):
    job = arm64.start(*arm64.scope("limited", "MemoryMax=200M"), *arm64.toy_job("allocate"))
    victim = job.ready()[1]
    arm64.run("kill", "-USR1", victim)
    job.wait()
    root = root_cause(arm64.ask("why", victim), "oom_cgroup", victim)
    assert (root["confidence"], root["memory"]["limit"]) == ("observed", 200 * MIB)
    assert "was seen choosing" in root["basis"][0]
    assert functions(root) == ["allocate", "<module>"]
    line = arm64.shell(f"dmesg | grep 'Killed process {victim} '")
    for kind in ("anon", "file"):
        logged = int(re.search(rf"{kind}-rss:(\d+)kB", line)[1]) * 1024
        assert root["memory"][kind] == pytest.approx(logged, abs=4 * MIB), line


def test_memory_of_a_living_rank_is_sampled_by_the_iterator(arm64):
    pid = arm64.start(*arm64.toy_job()).ready()[1]
    resident = int(arm64.shell(f"grep VmRSS /proc/{pid}/status").split()[1]) * 1024
    wanted = pytest.approx(resident, rel=0.15)
    wait_until(
        lambda: [row for row in arm64.ask("ps") if row["pid"] == pid and row["rss"] == wanted],
        "the rank's memory to be sampled",
    )
    files = arm64.shell("cat /proc/$(systemctl show --value -p MainPID rankwatch)/fdinfo/* || :")
    assert re.search(r"link_type:\s+iter", files)


def assert_stacks_are_exact(guest, *command, after="ready"):
    job = guest.start(*command)
    ready = job.expect("ready")[-1]
    job.expect(after)
    guest.run("kill", "-9", ready["pid"])
    job.wait()
    root = root_cause(guest.ask("why", ready["pid"]), "killed_by_process", ready["pid"])
    assert len(ready["main"]) > 80
    assert (root["stack"], root["stack_age"]) == (ready["main"], 0)
    assert ready["helper"] in [each["stack"] for each in root["threads"]]


@pytest.mark.parametrize("release", [*RELEASES, "Debian's"])
def test_every_frame_of_every_thread(arm64, release):
    python = f"/opt/pythons/{release}/bin/python" if release in RELEASES else "python"
    assert_stacks_are_exact(arm64, python, f"{arm64.jobs}/deep.py", 70)


def test_thread_is_found_when_its_c_library_does_not_say_where_its_id_is(arm64):
    forget = "import ctypes; ctypes.CDLL(None).syscall(96, None)"  # set_tid_address
    arm64.shell(f"mkdir -p /tmp/site; echo '{forget}' > /tmp/site/sitecustomize.py")
    python = ["env", "PYTHONPATH=/tmp/site", "/opt/pythons/3.9/bin/python"]
    assert_stacks_are_exact(arm64, *python, f"{arm64.jobs}/deep.py", 70)


def test_stacks_in_pages_that_numa_balancing_has_hidden(arm64):
    assert_stacks_are_exact(arm64, *arm64.job("deep"), 70, "hide", after="hidden")


@pytest.fixture(scope="module")
def fault(booted):
    """Calls a function of faults.c, with an address from that of a file's mapping."""
    install_library(booted, (CHECKOUT / "tests/jobs/faults.c").read_text(), "libfaults.so")

    def provoke(function, address_from, cause="segfault"):
        job = booted.start(
            "python", "-c", FAULTING, env={"PYTHONPATH": booted.jobs}, stdin=subprocess.PIPE
        )
        ready = job.expect("ready")[-1]
        job.process.communicate(f"{function} {address_from(ready['start'])}\n".encode())
        root = root_cause(booted.ask("why", ready["pid"]), cause, ready["pid"])
        assert functions(root) == ["<module>"]
        return root, ready["start"]

    return provoke


@pytest.mark.parametrize(("access", "tag"), [("read", 0), ("write", TAG)], ids=["read", "tagged"])
def test_fault_has_its_address_access_and_function(arm64, fault, access, tag):
    found = fault(f"{access}_at", lambda _: tag | 8)[0]["fault"]
    assert (found["address"], found["access"], found["code"]) == (8, access, "SEGV_MAPERR")
    assert (found["module"], found["symbol"]) == ("/opt/libfaults.so", f"{access}_at")


def test_jump_into_data(arm64, fault):
    root, start = fault("jump_to", lambda start: start)
    found = root["fault"]
    assert (found["address"], found["access"], found["code"]) == (start, "execute", "SEGV_ACCERR")


def test_tagged_address_beyond_the_end_of_a_file(arm64, fault):
    """In pages of 4 KiB, the place would be within the file."""
    root, _ = fault("read_at", lambda start: TAG | start + 16384, "bus_error")
    assert "/tmp/weights.bin was truncated to 80 KiB" in root["summary"]


@configured(*({"call_probes": kind} for kind in ("fexit", "kprobes", "tracepoint")))
def test_output_shortages_and_libraries_are_seen_in_system_calls(arm64):
    actions = ["raise_error", "abort", "open_too_many_files", "exceed_address_space"]
    actions += ["start_too_many_threads", "write_to_full_folder"]
    for action in actions:
        scenario = next(each for each in CATALOGUE if each.options.split()[0] == action)
        _, _, culprit = scenario.play(arm64, arm64.toy_job)
        root_cause(arm64.ask("why", culprit), scenario.cause, culprit)
        assert scenario.says in one_screen(arm64, culprit)
    NcclRanks(arm64)  # which waits for its library to be probed
    assert arm64.ask("doctor")["call_probes"] == arm64.settings["call_probes"]


class NcclRanks:
    """Two that call into NVIDIA's library as they are told; see tests/jobs/nccl_calls.py."""

    def __init__(self, guest):
        self._guest, self._folder, self._done = guest, guest.shell("mktemp -d"), 0
        command = ["env", "-C", self._folder, *guest.toy_job(program="nccl_calls")]
        self._job = guest.start(*command, env={"PYTHONPATH": "/opt/torch"})
        self.pids = self._job.ready()
        self.do("await_probes()")

    def tell(self, order):
        self._guest.shell(f"echo {shlex.quote(order)} | tee {self._folder}/orders-?")

    def do(self, order):
        self.tell(order)
        self._done += 2
        self._job.expect("done", self._done)


@configured({"stall_seconds": 5})
def test_nccl_calls_are_counted_in_each_ranks_communicators(arm64):
    ranks = NcclRanks(arm64)
    ranks.do("world = formed('id', 2, RANK); half = split(world, 0); other = formed('b', 2, RANK)")
    ranks.do("call('Send', other, 5, elements=7); call('AllReduce', half, 11, kind=BFLOAT16)")
    ranks.do("call('Reduce', world, 103 - 2 * RANK); watchdog([world] * (RANK == 0))")
    report = arm64.await_report(ranks.pids[0], lambda each: each["job"]["stall"])
    ahead, behind = (rank(report, number)["communicators"] for number in (0, 1))
    assert [(each["op"], each["count"], each["size"]) for each in ahead] == [
        ("send", 5, 28), ("all_reduce", 11, 512), ("reduce", 103, 1024),
    ]  # fmt: skip
    names = [each["communicator"] for each in ahead]
    assert names == [each["communicator"] for each in behind] and len(set(names)) == 3
    assert (behind[-1]["count"], behind[-1]["group_size"]) == (101, 2)
    assert (report["job"]["stall"]["cause"], report["job"]["stall"]["ranks"]) == (
        "hang_blocked",
        [1],
    )


@configured({"stall_seconds": 5})
def test_rank_that_gloo_waits_for(arm64):
    command = arm64.toy_job("sleep", "--asynchronous", program="hanging")
    job = arm64.start(*command, env={"PYTHONPATH": "/opt/torch"})
    pids = job.ready()
    job.expect("acting")
    report = arm64.await_report(pids[0], lambda each: (each["job"]["stall"] or {}).get("waiting"))
    stall = report["job"]["stall"]
    assert (stall["cause"], stall["ranks"], stall["waiting"]) == ("hang_blocked", [1], [0])
    behind, ahead = (rank(report, number)["collective"] for number in (1, 0))
    assert (behind["op"], behind["size"], behind["finished"]) == ("all_reduce", 1024, True)
    assert (ahead["count"], ahead["finished"]) == (behind["count"] + 1, False)


@pytest.fixture
def fast_ranks(arm64):
    """They have called too fast to be counted, and have stand-ins for PyTorch and the driver."""
    install_library(arm64, WORK, "libtorch_cpu.so", "libtorch_cuda.so", "libcuda.so.1")
    ranks = NcclRanks(arm64)
    ranks.do("_, torch = (ctypes.CDLL(f'/opt/libtorch_{each}.so') for each in ('cpu', 'cuda'))")
    ranks.do("world = formed('id', 2, RANK); cuda = ctypes.CDLL('/opt/libcuda.so.1')")
    ranks.do("while is_probed(nccl.ncclAllReduce): call('AllReduce', world)")
    return ranks


def await_cause(guest, pid, cause):
    report = guest.await_report(
        pid, lambda each: (each["job"]["stall"] or {}).get("cause") == cause
    )
    return report["job"]["stall"]


@configured({"stall_seconds": 5, "probe_hits_per_second": 10})
def test_mismatch_is_read_from_unfinished_work(arm64, fast_ranks):
    fast_ranks.do("watchdog([world], lambda: torch.check_one(RANK, 1009, 512))")
    await_cause(arm64, fast_ranks.pids[0], "hang_mismatch")
    answer = one_screen(arm64, fast_ranks.pids[0])
    assert "broadcast #1009" in answer and "all_reduce #1009" in answer


@configured({"stall_seconds": 5, "probe_hits_per_second": 10})
def test_wait_for_the_gpu_is_seen_in_samples_of_code(arm64, fast_ranks):
    fast_ranks.tell("RANK or cuda.synchronize()")
    stall = await_cause(arm64, fast_ranks.pids[0], "hang_blocked")
    assert (stall["ranks"], stall["waiting"]) == ([1], [0])
