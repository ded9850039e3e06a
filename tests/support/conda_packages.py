"""rankwatch's dependencies for another release of CPython, kept beside it."""

import re
import subprocess

from support.cache import cached
from support.machine import CHECKOUT
from support.pythons import conda_python


def dependencies_for(release):
    """A folder for PYTHONPATH. The interpreter itself stays bare, since it also runs test jobs."""
    listed = (CHECKOUT / "pyproject.toml").read_text().split("\ndependencies = [")[1]
    needed = re.findall(r'"(.+)"', listed.partition("\n]")[0])

    def install(folder, _):
        pip = [conda_python(release), "-m", "pip"]
        subprocess.run([*pip, "install", "--quiet", "--target", folder, *needed], check=True)

    return cached(f"packages-{release}", install, needed)
