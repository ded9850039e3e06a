"""Takes 10 MiB more memory each second, until it is killed. Run it only under a memory limit."""

import itertools
import time


def train() -> None:
    outputs = []
    for step in itertools.count(1):
        outputs.append(b"x" * 2**20)
        print(f"step {step}", flush=True)
        time.sleep(0.1)


if __name__ == "__main__":
    train()
