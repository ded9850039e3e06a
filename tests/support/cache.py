"""Keeps what is slow to build, for all test workers and later runs."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rankwatch-tests"


def cached(name, build, recipe=None):
    """Returns the folder that `build(folder, scratch)` creates, once for each name and recipe.

    It is built in place, since a conda environment cannot be moved. Others wait meanwhile.
    """
    if recipe:
        name += f"-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    folder = CACHE / name
    with locked(name):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)  # of a build that was interrupted
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                build(folder, Path(scratch))
            (folder / ".complete").touch()
    return folder


@contextlib.contextmanager
def locked(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
