"""Programs out of Debian packages, without the services that installing those would start."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from support.guest_image import CACHE
from support.requirements import unavailable


def program_from(package, name):
    if found := shutil.which(name):
        return found
    if not (CACHE / name).exists():
        if not shutil.which("apt-get"):
            unavailable(name)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            script = f"apt-get -qq download {package} && dpkg-deb --extract *.deb ."
            if subprocess.run(script, shell=True, cwd=scratch).returncode:
                unavailable(f"the package {package}")
            next(Path(scratch).glob(f"usr/*bin/{name}")).rename(CACHE / name)
    return CACHE / name
