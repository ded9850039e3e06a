"""Fetches from Debian's archive through this machine's mirror, without touching apt's state."""

from functools import cache
from pathlib import Path

from packager.common import ARCHITECTURES, BuildError, cached, run, write

RELEASE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def source(name: str) -> Path:
    """Returns a folder with the source package's files, and as `tree` its patched source."""

    def fetch(folder: Path) -> None:
        folder.mkdir()
        _apt_get("source", "--download-only", name, cwd=folder)
        run("dpkg-source", "--extract", "--no-copy", *folder.glob("*.dsc"), "tree", cwd=folder)

    return cached(f"source-{name}", fetch, RELEASE)


def source_version(name: str) -> str:
    changelog = source(name) / "tree/debian/changelog"
    return run("dpkg-parsechangelog", "--file", changelog, "--show-field", "Version").strip()


def binaries(names: list[str], architecture: str) -> list[Path]:
    def fetch(folder: Path) -> None:
        folder.mkdir()
        _apt_get("download", *(f"{name}:{architecture}" for name in names), cwd=folder)

    return sorted(cached(f"debs-{architecture}", fetch, RELEASE, names).glob("*.deb"))


def _apt_get(*arguments: str, cwd: Path) -> None:
    run("apt-get", *_updated_apt(), *arguments, cwd=cwd)


@cache
def _updated_apt() -> list[str]:
    """Returns the options of an apt whose lists are in the cache."""
    folder = cached("apt", lambda new: (new / "lists").mkdir(parents=True), RELEASE)
    origin = f"[signed-by={_KEYRING} arch={','.join(ARCHITECTURES)}] {_mirror()} {RELEASE} main"
    write(folder / "sources.list", f"deb {origin}\ndeb-src {origin}\n")
    settings = {
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": "/dev/null",
        "Dir::State::Lists": folder / "lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": folder,
        "APT::Architectures": ",".join(ARCHITECTURES),
        "Acquire::Languages": "none",
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    run("apt-get", *options, "update", "--error-on=any")
    return options


def _mirror() -> str:
    asked = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    if not (mirrors := run(*asked).split()):
        raise BuildError("apt knows no mirror of Debian here: build on Debian, after apt update")
    return mirrors[0]
