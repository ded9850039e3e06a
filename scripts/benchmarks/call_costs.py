"""Prints what the probes add to system calls and to DataLoaders: TORCH_PYTHON PAIRS SAMPLES.

It imports nothing of the other benchmarks, so that it also runs in the guest.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial

from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.bpf.source import BpfSource

# Each line of input starts an epoch: a small file is opened for every sample, and batches pass
# through shared memory. With a side, each sample is also resized as an image would be.
LOADER = """
import sys, tempfile, time, torch, tqdm

class Files(torch.utils.data.Dataset):
    def __init__(self, side):
        self.side = side

    def __len__(self):
        return int(sys.argv[1]) // (6 if self.side else 1)

    def __getitem__(self, index):
        with open(f"{folder}/{index % 500}", "rb") as file:
            sample = torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)
        if not self.side:
            return sample
        image = sample.view(1, 3, 32, 32) / 255
        return torch.nn.functional.interpolate(image, self.side, mode="bilinear")

with tempfile.TemporaryDirectory() as folder:
    for index in range(500):
        with open(f"{folder}/{index}", "wb") as file:
            file.write(bytes(3072))
    loaders = {
        side: torch.utils.data.DataLoader(Files(side), 32, num_workers=1, persistent_workers=True)
        for side in (0, 96)
    }
    for line in sys.stdin:
        start = time.perf_counter()
        for batch in tqdm.tqdm(loaders[int(line)]):
            pass
        print(time.perf_counter() - start, flush=True)
"""
ZERO, NULL = os.open("/dev/zero", os.O_RDONLY), os.open(os.devnull, os.O_WRONLY)
CALLS: dict[str, Callable[[], object]] = {
    "getppid": os.getppid,
    "read": partial(os.read, ZERO, 64),
    "write": partial(os.write, NULL, bytes(64)),
    "open and close": lambda: os.close(os.open(os.devnull, os.O_RDONLY)),
}


def time_of(call: Callable[[], object], count: int = 200) -> float:
    def batch() -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    return statistics.median(batch() for _ in range(25))


def main(python: str, pairs: str, samples: str) -> None:
    """The probes are switched in every pair, since a machine drifts by more than they cost."""
    loader = subprocess.Popen(
        [python, "-c", LOADER, samples],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
    )

    def epoch(side: int) -> float:
        assert loader.stdin and loader.stdout
        loader.stdin.write(b"%d\n" % side)
        return float(loader.stdout.readline())

    measures = {name: partial(time_of, call) for name, call in CALLS.items()}
    measures |= {"reading": partial(epoch, 0), "resizing": partial(epoch, 96)}
    taken: defaultdict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with loader, closing(BpfSource(WatchFilter(frozenset(), frozenset(), False))) as source:
        found, probes = proc.stat(loader.pid), source.inspector.call_probes
        assert found
        source.watch(found.key, descendants=True)  # and not this process, which makes the calls
        probes.idle_seconds = 0
        for number in range(-1, int(pairs)):
            for is_on in (number % 2 == 0, number % 2 == 1):
                probes.follow(is_on)
                probes.wait()
                for name, measure in measures.items():
                    value = measure()
                    taken[name]["on" if is_on else "off"] += [value] * (number >= 0)
            source.read()
        print(json.dumps([source.inspector.call_probe_kind, taken]))


if __name__ == "__main__":
    main(*sys.argv[1:])
