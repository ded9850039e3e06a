"""Starts tests/jobs/paced.py, on gloo or on the pretend GPU."""

import itertools
import sys

from support.pretend_gpu import environment_for, python_with_cuda

_numbers = itertools.count(29500)


def start_ranks(host, scenario, ranks, options, **variables):
    on_gpu = options.get("backend") == "nccl"
    variables |= environment_for("newest") if on_gpu else {}
    # They meet in a file, and the port only tells jobs apart.
    port = next(_numbers)
    variables |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    variables["STORE"] = f"file://{host.folder}/store-{port}"
    python = python_with_cuda("newest") if on_gpu else sys.executable
    command = [
        python,
        host.jobs / "paced.py",
        scenario,
        *(f"{name}={options[name]}" for name in options),
    ]
    return [host.start(*command, env=variables | {"RANK": str(rank)}) for rank in range(ranks)]


def pids_of(started):
    """By rank, once all have made a first collective."""
    return {rank: each.ready(1)[rank] for rank, each in enumerate(started)}
