"""What the steps share: the architectures, running a tool, and the cache."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomllib

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rankwatch-package"
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
PREFIX = "/usr/lib/rankwatch"
GLIBC = (2, 28)


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Architecture:
    name: str
    machine: str
    conda: str
    largest_page: int


ARCHITECTURES = {
    "amd64": Architecture("amd64", "x86_64", "linux-64", 4096),
    "arm64": Architecture("arm64", "aarch64", "linux-aarch64", 65536),
}


def run(*command: object, **options: Any) -> str:
    """Returns the tool's output, or raises an error with the end of it."""
    words = [str(each) for each in command]
    if not shutil.which(words[0]):
        raise BuildError(f"{words[0]} is not installed; see docs/installing.md")
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    if done.returncode:
        raise BuildError(f"{' '.join(words):.200} failed:\n{(done.stdout + done.stderr)[-4000:]}")
    return str(done.stdout)


def cached(name: str, build: Callable[[Path], object], *recipe: object) -> Path:
    """Returns the folder that `build` fills, once for each recipe. A path stands for its text."""
    parts = [each.read_text() if isinstance(each, Path) else each for each in recipe]
    folder = CACHE / f"{name}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Preparing {name}", flush=True)
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                build(draft := Path(scratch, name))
                draft.rename(folder)
    return folder


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def link_tree(source: Path, target: Path) -> None:
    """Copies by hard links, so a file in the copy must be replaced, never changed."""
    shutil.copytree(source, target, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
