"""Ranks that use up memory, each in one of the ways that real jobs do."""

import argparse
import ctypes
import mmap
import os
import signal
import time

import peers
from progress import report

MIB = 1 << 20
RANK = int(os.environ["RANK"])


def take(mebibytes):
    held.append(b"x" * int(mebibytes * MIB))


def train(seconds, each_step=lambda: None):
    """Steps of a tenth of a second, however slow the machine."""
    start = time.monotonic()
    for step in range(int(seconds * 10)):
        each_step()
        group.step()
        time.sleep(max(start + (step + 1) / 10 - time.monotonic(), 0))


def save():
    train(6)
    if RANK == 1:
        with open(f"{options.output_dir}/final-checkpoint.pt", "wb"):
            while True:
                take(8)
                time.sleep(0.05)
    train(600)


def creep():
    train(600, lambda: RANK == 1 and take(0.6))


def evaluate():
    train(15)
    train(600, lambda: take(2))


def load():
    for shard in sorted(os.listdir(options.model)):
        with open(f"{options.model}/{shard}", "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        while piece := mapped.read(2 * MIB):
            held.append(piece)
            train(0.1)
        mapped.close()


def copy_on_write():
    dataset = [b"%01000d" % number for number in range(60_000)]
    for _ in range(4):
        if os.fork() == 0:
            os.closerange(0, 64)  # an orphan must not keep the test's connection open
            time.sleep(3)
            for index, _item in enumerate(dataset):
                if index % 500 == 0:
                    time.sleep(0.1)
            signal.pause()
    os.wait()
    raise RuntimeError("a worker died")


def fill_tmpfs():
    train(2)
    with open("/dev/shm/dataset-cache", "wb", buffering=0) as file:
        train(600, lambda: file.write(b"x" * 2 * MIB))


def pin():
    buffer = ctypes.create_string_buffer(100 * MIB)
    assert ctypes.CDLL(None).mlock(buffer, len(buffer)) == 0
    train(3)
    train(600, lambda: take(4))


def level_off():
    """A ramp at the start, and then as much page cache as the limit allows."""
    train(8, lambda: take(1.2))
    with open(f"{options.output_dir}/stream", "wb", buffering=0) as file:
        train(12, lambda: (file.write(b"x" * 2 * MIB), os.fdatasync(file.fileno())))


def neighbouring_rank_spikes():
    take(120 * (RANK == 0))
    train(5)
    train(600, lambda: RANK == 1 and take(3))


def idle():
    train(600)


parser = argparse.ArgumentParser()
parser.add_argument("story")
parser.add_argument("--hold", type=int, default=0, help="MiB")
parser.add_argument("--output_dir", default="/var/tmp")
parser.add_argument("--model")
options, _ = parser.parse_known_args()
held = []
take(options.hold)
group = peers.join()
group.step()
report("ready")
globals()[options.story]()
