"""Ranks on real GPUs, each of which acts on SIGUSR1: on_gpu.py ACTION"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from progress import report


def reduce_101_times():
    for _ in range(101):
        dist.all_reduce(data)
        time.sleep(0.01)
    torch.cuda.synchronize()
    report("done")
    signal.pause()


def run_out_of_memory():
    held = []
    while True:
        held.append(torch.empty(1 << 30, dtype=torch.uint8, device=device))


def use_illegal_address():
    class Nowhere:
        __cuda_array_interface__ = {
            "shape": (1 << 40,),
            "typestr": "|u1",
            "data": (data.data_ptr(), False),
            "version": 2,
        }

    torch.as_tensor(Nowhere(), device=device)[-1024:].fill_(1)
    torch.cuda.synchronize()


def wait_for_the_others():
    dist.all_reduce(data)
    torch.cuda.synchronize()


signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
asked = []
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
data = torch.ones(1 << 18, device=device)
for _ in range(5):
    wait_for_the_others()
report("ready", uuid=f"GPU-{torch.cuda.get_device_properties(device).uuid}")
while not asked:
    time.sleep(0.05)
globals()[sys.argv[1]]()
