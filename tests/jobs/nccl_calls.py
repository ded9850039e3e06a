"""Calls into NVIDIA's real libnccl, which without a GPU rejects each call at once.

It runs the lines of Python that it finds in the named pipe `orders-RANK`.
"""

import ctypes
import importlib.util
import os
import threading
import time
from ctypes import c_char, c_int, c_size_t, c_void_p

from progress import report

FLOAT32, BFLOAT16 = 7, 9
BREAKPOINTS = b"\xcc", b"\xa0\x00\x20\xd4"  # of x86-64 and arm64
folder = os.environ.get("NCCL_FOLDER") or os.path.join(
    importlib.util.find_spec("nvidia.nccl").submodule_search_locations[0], "lib"
)
nccl = ctypes.CDLL(f"{folder}/{os.environ.get('NCCL_NAME', 'libnccl.so.2')}")
buffers = []


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", c_char * 128)]


def is_probed(function):
    return ctypes.string_at(function, 4).startswith(BREAKPOINTS)


def await_probes():
    """This function's is the last to be put on, as a breakpoint instruction."""
    while not is_probed(nccl.ncclCommInitRankScalable):
        time.sleep(0.01)
    # On its own, a probe gets its program a moment after its breakpoint.
    time.sleep(0.05)


def communicator():
    buffers.append(ctypes.create_string_buffer(4 << 20))
    return c_void_p(ctypes.addressof(buffers[-1]))


def formed(name, size, rank):
    """NCCL cannot make one here, so this is stored where NCCL would store it."""
    buffers.append(made := c_void_p())
    nccl.ncclCommInitRank(ctypes.byref(made), size, UniqueId(name.encode()), rank)
    made.value = communicator().value
    return made


def split(parent, colour):
    buffers.append(made := c_void_p())
    nccl.ncclCommSplit(parent, colour, 0, ctypes.byref(made), None)
    made.value = communicator().value
    return made


def call(name, comm, times=1, elements=256, kind=FLOAT32):
    data = [None] * (1 if name in ("Send", "Recv", "Bcast") else 2) + [c_size_t(elements), kind]
    between = {"Reduce": 2, "AllGather": 0, "AlltoAll": 0}.get(name.removesuffix("Config"), 1)
    for _ in range(times):
        getattr(nccl, f"nccl{name}")(*data, *[0] * between, comm, None, None)


def watchdog(unfinished, check=lambda: None):
    """As PyTorch's, which asks about the communicator of each unfinished piece of work."""

    def run():
        ctypes.CDLL(None).prctl(15, b"pt_nccl_watchdg")
        while True:
            for comm in unfinished:
                nccl.ncclCommGetAsyncError(comm, ctypes.byref(c_int()))
                check()
            if aborting:
                os.write(2, b"Watchdog caught collective operation timeout: Timeout(ms)=600000\n")
                os.abort()
            time.sleep(0.1)

    threading.Thread(target=run, daemon=True).start()


aborting = False
RANK = int(os.environ.get("RANK", 0))
os.mkfifo(f"orders-{RANK}")
orders = open(os.open(f"orders-{RANK}", os.O_RDWR))  # noqa: SIM115
report("ready", rank=RANK)
for line in orders:
    exec(line)
    report("done", rank=RANK)
