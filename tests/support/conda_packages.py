"""rankwatch's dependencies for another release of CPython, kept beside it."""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from support.guest_image import CACHE
from support.machine import CHECKOUT
from support.pythons import conda_python


def dependencies_for(release):
    """A folder for PYTHONPATH. The interpreter itself stays bare, since it also runs test jobs."""
    listed = (CHECKOUT / "pyproject.toml").read_text().split("\ndependencies = [")[1]
    needed = re.findall(r'"(.+)"', listed.partition("\n]")[0])
    folder = CACHE / f"packages-{release}-{hashlib.sha256(repr(needed).encode()).hexdigest()[:12]}"
    if not folder.exists():
        install = [conda_python(release), "-m", "pip", "install", "--quiet", "--target"]
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            subprocess.run([*install, f"{scratch}/packages", *needed], check=True)
            if not folder.exists():  # another worker may have been faster
                Path(scratch, "packages").rename(folder)
    return folder
