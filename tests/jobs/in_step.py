"""in_step.py FOLDER MEBIBYTES: each step computes, touches that much memory, and ends at a barrier.

The folder has barrier.c's library, and the file of the barrier.
"""

import ctypes
import mmap
import os
import sys
import time

from progress import report

folder, size = sys.argv[1], int(sys.argv[2]) << 20
nccl = ctypes.CDLL(f"{folder}/libnccl.so.2")
shared = mmap.mmap(os.open(f"{folder}/barrier", os.O_RDWR), mmap.PAGESIZE)
barrier = ctypes.byref(ctypes.c_char.from_buffer(shared))
if "RANK" not in os.environ:
    sys.exit(nccl.make_barrier(barrier, 2) and 0)
cache = bytearray(b"x") * size


def step(number):
    end = time.thread_time() + 0.05
    while time.thread_time() < end:
        pass
    part = size // 32
    sum(cache[number % 32 * part : (number % 32 + 1) * part : mmap.PAGESIZE])
    time.sleep(0.05)


report("ready")
for number in range(1 << 30):
    step(number)
    nccl.ncclAllReduce(None, None, ctypes.c_long(2), 7, 0, barrier, None)
