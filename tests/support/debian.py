"""Programs out of Debian packages, without the services that installing those would start."""

import shutil
import subprocess

from support.cache import cached
from support.requirements import unavailable


def program_from(package, name):
    def extract(folder, scratch):
        script = f"apt-get -qq download {package} && dpkg-deb --extract *.deb ."
        if subprocess.run(script, shell=True, cwd=scratch).returncode:
            unavailable(f"the Debian package {package}")
        folder.mkdir()
        next(scratch.glob(f"usr/*bin/{name}")).rename(folder / name)

    return shutil.which(name) or cached(f"{package}-{name}", extract) / name
