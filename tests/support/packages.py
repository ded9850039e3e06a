"""The packages of this checkout, as scripts/package builds them."""

import hashlib
import shutil
import subprocess
import sys
import time

from support.cache import CACHE, cached
from support.machine import CHECKOUT
from support.requirements import unavailable

PATTERNS = {"deb": "*.deb", "rpm": "*.rpm", "image": "*.tar", "wheel": "*.whl"}
SOURCES = [
    "rankwatch",
    "bpf",
    "po",
    "systemd",
    "scripts/packager",
    "hatch_build.py",
    "pyproject.toml",
]
TOOLS = {"rpm": ["rpmbuild"], "image": ["umoci"]}
KEPT_SECONDS = 24 * 3600


def package(kind, arch="amd64", revision=1):
    """Returns the file, built once for each state of the checkout. A higher revision upgrades."""

    def build(folder, _):
        for tool in ("micromamba", "dpkg-source", "aarch64-linux-gnu-strip", *TOOLS.get(kind, [])):
            if not shutil.which(tool):
                unavailable(f"{tool}, which scripts/package needs")
        _forget_old_packages()
        options = [f"--kind={kind}", f"--arch={arch}", f"--revision={revision}"]
        command = [sys.executable, "-m", "packager", *options, f"--output={folder}"]
        subprocess.run(command, cwd=CHECKOUT / "scripts", check=True)

    folder = cached(f"dist-{kind}-{arch}", build, (revision, _state_of_checkout()))
    return next(folder.glob(PATTERNS[kind]))


def _state_of_checkout():
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *SOURCES]
    names = subprocess.run(listing, cwd=CHECKOUT, check=True, capture_output=True, text=True).stdout
    return [
        (name, hashlib.sha256((CHECKOUT / name).read_bytes()).hexdigest())
        for name in sorted(names.split("\0"))
        if (CHECKOUT / name).is_file()
    ]


def _forget_old_packages():
    for mark in CACHE.glob("dist-*/.complete"):
        if mark.stat().st_mtime < time.time() - KEPT_SECONDS:
            shutil.rmtree(mark.parent, ignore_errors=True)
