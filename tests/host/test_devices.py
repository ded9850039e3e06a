"""Which GPUs the daemon holds open, and which links it reports, on a node made of files."""

import contextlib
import itertools
from pathlib import Path

import pytest

from rankwatch.sources.connections import open_files
from support.devices import FakeDevices
from support.gpus import FakeGpus
from support.reports import rank
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("ebpf")


@pytest.fixture
def devices(host):
    host.configure(sample_seconds=0.2)
    return FakeDevices(host.folder / "node")


def held_by(daemon, gpus):
    """The numbers of the GPUs that its helpers have open."""
    helpers = []
    with contextlib.suppress(OSError):
        helpers = Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text().split()
    files = {file for pid in helpers for file in open_files(int(pid))}
    return [number for number, file in enumerate(gpus.files) if str(file) in files]


def start(host, gpus, command, gpu):
    """Start a job of one rank on that GPU. Return once NVML has shown it there."""
    (process,) = host.idle_ranks(1, command)
    gpus.add(f"process {gpu} {process.pid} 100")
    host.await_report(process.pid, lambda report: rank(report, 0)["gpus"])
    return process


@pytest.mark.full
def test_only_the_gpus_that_jobs_have_opened_are_held(host, devices):
    gpus = FakeGpus(host)
    daemon = host.start_daemon(altered_by=devices.redirection)
    host.idle_ranks(1, devices.opening("nvidiactl"))
    first = start(host, gpus, devices.opening("nvidiactl", "nvidia0"), gpu=1)
    assert held_by(daemon, gpus) == [1]
    second = start(host, gpus, devices.opening("nvidia1"), gpu=0)
    assert held_by(daemon, gpus) == [0, 1]
    first.kill()
    wait_until(lambda: held_by(daemon, gpus) == [0], "the first job's GPU to be let go")
    second.kill()
    wait_until(lambda: held_by(daemon, gpus) == [], "the last GPU to be let go")
    assert sorted(each["state"] for each in host.ask("jobs")) == ["failed", "failed", "running"]


@pytest.mark.parametrize("obstacle", ["no lookup by address", "an unlisted device"])
def test_all_are_held_where_one_cannot_be_picked(host, devices, obstacle):
    gpus = FakeGpus(host)
    if obstacle == "an unlisted device":
        devices.write("proc/driver/nvidia/gpus/0000:4b:00.0/information", "")
    else:
        gpus.add("by_address 1 6")
    daemon = host.start_daemon(altered_by=devices.redirection)
    start(host, gpus, devices.opening("nvidia0"), gpu=1)
    assert held_by(daemon, gpus) == [0, 1]


@pytest.mark.parametrize(("error", "lost"), [(15, True), (999, False)])
def test_gpu_that_fails_to_open_leaves_the_others_readable(host, devices, error, lost):
    gpus = FakeGpus(host)
    daemon = host.start_daemon(altered_by=devices.redirection)
    first = start(host, gpus, devices.opening("nvidia0"), gpu=1)
    gpus.add(f"by_address 1 {error}")
    start(host, gpus, devices.opening("nvidia1"), gpu=0)
    assert held_by(daemon, gpus) == [0]
    (gpu,) = rank(host.ask("why", first.pid), 0)["gpus"]
    assert (gpu["index"], gpu["lost"]) == (1, lost)


def test_link_that_flapped_during_the_job(host, devices):
    host.start_daemon(altered_by=devices.redirection)
    (process,) = host.idle_ranks(1, devices.opening("infiniband/uverbs1"))
    counts = itertools.count(4)

    def flap_both():
        """Until it is seen: what a counter showed at its first reading was before the job."""
        count = next(counts)
        devices.set_times_down("mlx5_0", count)
        devices.set_times_down("mlx5_1", count)
        return host.ask("why", process.pid)["job"]["link_flaps"]

    host.await_report(process.pid, lambda report: report["findings"])
    wait_until(flap_both, "a flap to be reported")
    process.kill()
    report = host.await_report(process.pid, lambda report: report["final"])
    assert [each["name"] for each in report["job"]["link_flaps"]] == ["mlx5_1/1"]
