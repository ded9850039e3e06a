"""The probe on PyTorch's work and the wait for a GPU, with no CUDA build of PyTorch.

The suite nccl has the real thing.
"""

import subprocess
import time

import pytest

from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.bpf.source import BpfSource
from support.gpus import nccl_library
from support.stand_in_work import work_source
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("ebpf")

TORCH = work_source(op_at=124)
RANK = """
import ctypes, os, sys, threading, time
copies_of_nccl = [ctypes.CDLL(path) for path in sys.argv[1:]]
_, torch, cuda = map(ctypes.CDLL, ["./libtorch_cpu.so", "./libtorch_cuda.so", "./libcuda.so.1"])

def watchdog():
    while True:
        first = 7 + os.path.exists("advance")
        for op, number in [(1, first), (13, 2), (0, 9)]:
            torch.check_one(op, ctypes.c_long(number), ctypes.c_long(512))
        time.sleep(0.01)

threading.Thread(target=watchdog, daemon=True).start()
print("ready", flush=True)
while not os.path.exists("advance"):
    pass
cuda.synchronize()
"""


def test_oldest_work_its_advance_and_the_wait_for_the_gpu(host):
    for name in ("libtorch_cpu.so", "libtorch_cuda.so", "libcuda.so.1"):
        build = ["gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", host.folder / name]
        subprocess.run(build, input=TORCH.encode(), check=True)
    host.run("cp", "--reflink=auto", nccl_library(), "libnccl.so.2")
    job = host.start("python", "-c", RANK, nccl_library(), "./libnccl.so.2")
    job.await_line("ready")
    key = proc.stat(job.pid).key
    source = BpfSource(WatchFilter(frozenset(), frozenset(), whole_node=False))

    def inspected(condition):
        def fitting_backlog():
            source.inspector.watch_polls([], [key], 0.1)
            backlog = source.inspector.heartbeat(key).heartbeat.backlog
            return condition(backlog) and backlog

        return wait_until(fitting_backlog, "the backlog to meet its condition")

    def calls(backlog):
        return sorted(tuple(work.call) for work in backlog.unfinished)

    try:
        source.inspector.probe_collectives(key, just_mapped=True)
        first = inspected(lambda each: calls(each) == [(2, "recv", 512), (7, "all_reduce", 512)])
        assert (first.shows_work, first.waits_for_gpu_since) == (True, None)
        moment = time.monotonic_ns()
        (host.folder / "advance").touch()
        later = inspected(
            lambda each: each.waits_for_gpu_since and (8, "all_reduce", 512) in calls(each)
        )
        assert later.advanced > moment
    finally:
        source.close()
