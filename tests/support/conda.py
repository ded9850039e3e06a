"""Environments from conda-forge."""

import shutil
import subprocess

from support.cache import cached, locked
from support.requirements import unavailable


def conda_environment(name, package, *more):
    def create(prefix, _):
        if not shutil.which("micromamba"):
            unavailable(f"{package} comes from conda-forge, through micromamba")
        with locked("micromamba"):  # environments share its downloads
            command = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge"]
            subprocess.run([*command, package, *more], check=True)

    return cached(name, create)
