"""Ranks that train over gloo until one of them does something else: hanging.py ACTION

An action that can end does so on SIGUSR1, and training goes on.
"""

import argparse
import contextlib
import ctypes
import fcntl
import os
import select
import signal
import socket
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn  # now, or DDP imports it later and it holds on to the group
from filelock import FileLock
from progress import report
from torch.utils.file_baton import FileBaton

RANK = int(os.environ["RANK"])


class Released(Exception):
    pass


def release(*_):
    raise Released


def sleep():
    time.sleep(3600)


def spin():
    while True:
        pass


def fill_pipe():
    _, writer = os.pipe()
    os.write(writer, bytes(1 << 20))


def take_file_lock():
    with open("taken.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)


def open_named_pipe():
    os.mkfifo("batches")
    os.open("batches", os.O_RDONLY)


def read_socket():
    with socket.create_server(("127.0.0.1", 0)) as server:
        report("listening", port=server.getsockname()[1])
        socket.create_connection(server.getsockname()).recv(1)


class StuckDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG, or it would outlive the test
        sleep()


def fetch():
    next(iter(torch.utils.data.DataLoader(StuckDataset(), num_workers=1)))


def stop_itself():
    os.kill(os.getpid(), signal.SIGSTOP)


def extra_barrier():
    dist.barrier()


def use_another_group():
    dist.all_reduce(torch.ones(1), group=other_group)


def receive():
    dist.recv(torch.ones(1), src=1 - RANK)


def leave():
    sys.exit(0)


def save_checkpoint():
    sleep()


def evaluate():
    spin()


def serve():
    if RANK == 0:
        server = socket.create_server(("127.0.0.1", 0))
        while not select.select([server], [], [], 0.3)[0]:
            print("GET /health", file=sys.stderr)
    dist.broadcast(torch.ones(1), src=0)


def replay_graphs():
    """The host makes no call into the library."""
    end = time.monotonic() + options.seconds
    while time.monotonic() < end:
        torch.ones(100, 100) @ torch.ones(100, 100)
        time.sleep(0.01)


def idle():
    time.sleep(options.seconds)


def download():
    """In a thread, as the Hugging Face hub does."""

    def write():
        while True:
            with open("downloaded", "wb") as file:
                file.write(bytes(1 << 16))
            time.sleep(0.05)

    thread = threading.Thread(target=write)
    thread.start()
    thread.join()


def pause_twice():
    for _ in range(2):
        with contextlib.suppress(Released):
            sleep()
        train(2)
        report("paused")


def await_download():
    FileLock("taken.lock").acquire()


def await_build():
    FileBaton("build/lock").wait()


def act():
    report("acting")
    try:
        signal.signal(signal.SIGUSR1, release)
        globals()[options.action]()
    except Released:
        pass


def train(steps):
    for _ in range(steps):
        if options.asynchronous:
            dist.all_reduce(torch.ones(256), async_op=True).wait()
        else:
            model(torch.ones(2, 8)).sum().backward()
            dist.all_reduce(torch.ones(256))
        time.sleep(options.step_seconds)


parser = argparse.ArgumentParser()
parser.add_argument("action")
parser.add_argument("--ranks", type=int, nargs="+", default=[1], help="those that act")
parser.add_argument("--at", choices=["rendezvous", "start", "training"], default="training")
parser.add_argument("--timeout", type=float, default=600)
parser.add_argument("--joining", type=float, default=600, help="its timeout")
parser.add_argument("--seconds", type=float, default=4)
parser.add_argument("--step-seconds", type=float, default=0.02)
parser.add_argument("--buffers", action="store_true", help="which DDP broadcasts at each step")
parser.add_argument("--asynchronous", action="store_true", help="no stack names a collective")
parser.add_argument("--then", type=int, default=10**6, help="steps")
options = parser.parse_args()

report("ready")
if options.at == "rendezvous" and RANK in options.ranks:
    act()
if "LISTENER" in os.environ and RANK == 0:  # the small launcher's
    store = dist.TCPStore(
        "127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=True, wait_for_workers=False,
        master_listen_fd=int(os.environ["LISTENER"]), multi_tenant=True,
    )  # fmt: skip
os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
dist.init_process_group("gloo", timeout=timedelta(seconds=options.joining))
other_group = dist.new_group() if options.action == "use_another_group" else None
for _ in range(10 if options.at == "start" else 0):
    dist.barrier()
if options.at == "start" and RANK in options.ranks:
    act()
layer = torch.nn.BatchNorm1d(8) if options.buffers else torch.nn.Linear(8, 8)
model = torch.nn.parallel.DistributedDataParallel(layer)
train(5)
dist.group.WORLD.set_timeout(timedelta(seconds=options.timeout))
report("training")
if options.at == "training" and RANK in options.ranks:
    act()
if options.action != "extra_barrier" or RANK in options.ranks:
    train(options.then)
dist.all_reduce(torch.ones(256))
# A group that is still held keeps its threads, and one that takes the GIL during exit aborts.
model = other_group = None
dist.destroy_process_group()
