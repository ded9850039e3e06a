"""What needs PyTorch: the catalogue of causes, and the service beside other tools in the guest."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result

CHECKOUT = Path(__file__).resolve().parents[2]
TORCH_PYTHON = CHECKOUT / ".venv/bin/python"


def catalogue() -> Iterator[Result]:
    return _scoreboard("host")


def guest_catalogue() -> Iterator[Result]:
    return _scoreboard("guest")


def guest_tools() -> Iterator[Result]:
    command = [str(TORCH_PYTHON), "-m", "support.footprints"]
    printed = subprocess.check_output(command, cwd=CHECKOUT / "tests", text=True)
    for name, seconds, megabytes in re.findall(r"^FOOTPRINT (\S+) (\S+) (\S+)$", printed, re.M):
        yield Result(f"in the guest, start-up of {name}", float(seconds), "s")
        yield Result("  its RSS", float(megabytes), "MB")


def _scoreboard(where: str) -> Iterator[Result]:
    command = [str(TORCH_PYTHON), "-m", "support.scoreboard", where]
    status = subprocess.run(command, cwd=CHECKOUT / "tests").returncode
    yield Result(f"tables with a wrong answer, {where}", float(status != 0), "", 0)
