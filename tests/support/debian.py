"""Debian's packages, of any release, without the services that installing those would start."""

import shutil
import subprocess

from support.cache import cached
from support.guest_image import RELEASE, apt_sources
from support.requirements import unavailable


def mirror_of(release):
    """Returns the line of sources.list for that release, on this machine's mirror."""
    mirror = next((line for line in apt_sources() if f" {RELEASE} " in line), None)
    if not mirror:
        unavailable(f"packages of {release} need a Debian mirror")
    return mirror.replace(f" {RELEASE} ", f" {release} ")


def apt_options(release, scratch, *further):
    """Fetches that release's lists into `scratch`. Returns the options with which apt uses them."""
    (scratch / "sources.list").write_text(mirror_of(release) + "\n")
    (scratch / "lists").mkdir()
    options = [
        f"-oDir::Etc::SourceList={scratch}/sources.list", "-oDir::Etc::SourceParts=/dev/null",
        f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}", *further,
    ]  # fmt: skip
    subprocess.run(["apt-get", *options, "update"], check=True, stdout=subprocess.DEVNULL)
    return options


def program_from(package, name):
    def extract(folder, scratch):
        script = f"apt-get -qq download {package} && dpkg-deb --extract *.deb ."
        if subprocess.run(script, shell=True, cwd=scratch).returncode:
            unavailable(f"the Debian package {package}")
        folder.mkdir()
        next(scratch.glob(f"usr/*bin/{name}")).rename(folder / name)

    return shutil.which(name) or cached(f"{package}-{name}", extract) / name
