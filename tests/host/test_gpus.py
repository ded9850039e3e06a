"""The real pynvml against a fake driver."""

import os
import signal

import pytest

from support.gpus import FakeGpus
from support.reports import MIB, assert_follows_root, one_screen, rank, root_cause
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("ebpf")


@pytest.fixture
def gpus(host):
    host.configure(sample_seconds=0.2, stall_seconds=1)
    return FakeGpus(host)


def start(host, gpus, *options):
    daemon = host.start_daemon()
    job = host.start(*host.toy_job(*options))
    pids = job.ready()
    gpus.give(pids)
    return daemon, job, pids


def await_error(host, pid):
    host.await_report(
        pid,
        lambda report: any(gpu["errors"] for each in report["findings"] for gpu in each["gpus"]),
    )


def helpers_of(daemon):
    with open(f"/proc/{daemon.pid}/task/{daemon.pid}/children") as children:
        return children.read().split()


def test_last_sample_before_a_death(host, gpus):
    gpus.add("throttle 1 0x44", f"process 1 {os.getpid()} 500")
    daemon, job, pids = start(host, gpus)
    assert "1: 16.6 GiB" in host.run("rankwatch", "ps").stdout
    assert len(helpers_of(daemon)) == 1
    host.kill(pids[1])
    gpus.remove(f"process 1 {pids[1]} 17000")
    job.wait()
    wait_until(lambda: not helpers_of(daemon), "NVML to be closed once no job runs")

    report = host.ask("why", pids[1])
    (gpu,) = root_cause(report, "killed_by_process", pids[1])["gpus"]
    assert 0 <= gpu.pop("age") < 5
    assert [(each["pid"], each["used"]) for each in gpu.pop("others")] == [(os.getpid(), 500 * MIB)]
    assert gpu == {
        "index": 1, "uuid": "GPU-00000000-0000-0000-0000-000000000001", "pci": "0000:4b:00",
        "name": "Fake 24GB", "total": 24576 * MIB, "used": 17500 * MIB, "own": 17000 * MIB,
        "utilization": 97, "temperature": 62, "power": 310.5, "power_limit": 350.0,
        "throttling": ["power cap", "overheating"], "ecc_corrected": 5, "ecc_uncorrected": 0,
        "clock": 1980, "remapped_rows": 2, "remapping_pending": False, "remapping_failed": False,
        "nvlink_errors": 0, "pcie_replays": 0, "lost": False, "errors": [],
        "instance": None, "recovery": None,
    }  # fmt: skip
    assert (rank(report, 0)["gpus"][0]["nvlink_errors"], report["job"]["gpu_note"]) == (3, None)
    row = "1: 17.1 GiB of 24.0 GiB (16.6 GiB by this process), 97% busy, 62 C, throttled"
    assert row in one_screen(host)


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("xid 1 79", "GPU 1: it fell off the bus (Xid 79). The cause is the hardware."),
        ("xid 1 31", "an illegal address (Xid 31). The cause is probably the program."),
        ("lost 1", "GPU 1: it fell off the bus. The cause is the hardware."),
        ("ecc 1 2", "GPU 1: an uncorrectable error in its memory. The cause is the hardware."),
    ],
)
def test_gpu_fault(host, gpus, fault, says):
    _, job, pids = start(host, gpus, "raise_cuda_error")
    gpus.add(fault)
    await_error(host, pids[1])
    os.kill(pids[1], signal.SIGUSR1)
    job.wait()
    report = host.ask("why", pids[1])
    assert says in one_screen(host)
    assert root_cause(report, "gpu_fault", pids[1])["gpus"][0]["own"] == 17000 * MIB
    assert_follows_root(report, rank(report, 0))
    assert rank(report, 0)["gpus"][0]["errors"] == []


def test_rank_whose_gpu_failed_is_the_cause_although_its_peer_raises(host, gpus):
    _, job, pids = start(host, gpus, "raise_cuda_error", "--wait-to-be-stopped")
    gpus.add("xid 1 74")
    await_error(host, pids[1])
    os.kill(pids[0], signal.SIGUSR1)
    job.wait()
    report = host.ask("why", pids[0])
    assert rank(report, 0)["caused_by"] == root_cause(report, "gpu_fault", pids[1])["id"]


@pytest.mark.parametrize(
    "lines",
    [["xid 1 63"], [f"process 1 {os.getpid()} 500", "xid 1 31", "xid 1 92"]],
    ids=["harmless", "shared"],
)
def test_xid_that_did_not_end_the_rank(host, gpus, lines):
    gpus.add(*(each for each in lines if "process" in each))
    _, job, pids = start(host, gpus, "raise_cuda_error")
    gpus.add(*(each for each in lines if "xid" in each))
    await_error(host, pids[1])
    os.kill(pids[1], signal.SIGUSR1)
    job.wait()
    root = root_cause(host.ask("why", pids[1]), "python_exception", pids[1])
    assert [each["xid"] for each in root["gpus"][0]["errors"]] == [int(lines[-1].split()[-1])]


@pytest.mark.parametrize("holder", ["stranger", "rank"])
def test_cuda_oom_names_who_else_held_the_gpu(host, gpus, holder):
    _, job, pids = start(host, gpus, "run_out_of_gpu_memory")
    pid = pids[0] if holder == "rank" else host.start("sleep", 600).pid
    gpus.add(f"process 1 {pid} 7000")
    host.await_report(pids[1], lambda report: rank(report, 1)["gpus"][0]["others"])
    os.kill(pids[1], signal.SIGUSR1)
    job.wait()
    root_cause(host.ask("why", pids[1]), "cuda_oom", pids[1])
    text = one_screen(host)
    assert f"On GPU 1, {'rank 0' if holder == 'rank' else 'sleep'} (pid {pid}" in text
    assert ("set_device" in text) == (holder == "rank")


def test_other_mig_instances_are_not_blamed(host, gpus):
    host.start_daemon()
    job = host.start(*host.toy_job("run_out_of_gpu_memory"))
    pids = job.ready()
    gpus.add(f"process 1 {os.getpid()} 9000 2", f"process 1 {pids[1]} 5000 1")
    host.await_report(pids[1], lambda report: rank(report, 1)["gpus"])
    gpus.add("xid 1 95 2", "xid 1 63 1")
    await_error(host, pids[1])
    os.kill(pids[1], signal.SIGUSR1)
    job.wait()
    (gpu,) = root_cause(host.ask("why", pids[1]), "cuda_oom", pids[1])["gpus"]
    assert (gpu["instance"], gpu["used"], gpu["others"]) == (1, 5000 * MIB, [])
    assert [each["xid"] for each in gpu["errors"]] == [63]
    assert "4.9 GiB in MIG instance 1" in one_screen(host)


def test_worker_left_holding_gpu_memory(host, gpus):
    _, job, pids = start(host, gpus, "--worker", "optional")
    worker = job.expect("ready", 2)[1]["worker"]
    gpus.add(f"process 1 {worker} 2048")
    host.await_report(pids[1], lambda report: rank(report, 1)["gpus"][0]["others"])
    host.kill(pids[1])
    job.wait()
    assert f"(pid {worker}) still held 2.0 GiB on GPU 1" in one_screen(host)


@pytest.mark.full
def test_hung_nvml_delays_nothing_and_is_reported(host, gpus):
    daemon, job, pids = start(host, gpus)
    gpus.add("hang")
    host.await_report(pids[1], lambda report: report["job"]["gpu_note"])
    assert len(helpers_of(daemon)) == 1
    host.kill(pids[1])
    job.wait()
    assert root_cause(host.ask("why", pids[1]), "killed_by_process", pids[1])["gpus"][0]["age"] > 2
    assert "NVML has not answered for" in one_screen(host)
    wait_until(lambda: not helpers_of(daemon), "NVML to be closed once no job runs")


@pytest.mark.parametrize(
    ("state", "note"),
    [
        ("init 9", "no NVIDIA driver was found"),
        ("init 18", "NVML failed: RM has detected an NVML/RM version mismatch."),
        ("crash", "NVML's helper crashed"),
    ],
)
@pytest.mark.parametrize(
    ("number", "cause", "times"),
    [(signal.SIGUSR1, "cuda_oom", 1), (signal.SIGKILL, "killed_by_process", 0)],
    ids=["the GPU matters", "it does not"],
)
def test_without_gpu_state_the_answer_says_so_once(host, gpus, state, note, number, cause, times):
    gpus.add(state)
    host.start_daemon()
    job = host.start(*host.toy_job("run_out_of_gpu_memory"))
    pids = job.ready()
    host.await_report(pids[1], lambda report: report["job"]["gpu_note"] == note)
    host.kill(pids[1], number)
    job.wait()
    report = host.ask("why", pids[1])
    assert (root_cause(report, cause, pids[1])["gpus"], report["job"]["gpu_note"]) == ([], note)
    assert one_screen(host).count(note) == times
