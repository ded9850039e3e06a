"""Reads what programs and libraries need of a system, and checks it."""

import re
from pathlib import Path

from packager.common import GLIBC, Architecture, BuildError, run

# glibc, and the libgcc that it loads itself to end a thread.
_OF_THE_SYSTEM = re.compile(r"(lib(c|m|dl|rt|util|pthread|resolv|gcc_s)|ld-linux-[\w-]+)\.so\.\d")
# The second is the newest in RHEL 8's libgcc.
_NEWEST = {"GLIBC": GLIBC, "GCC": (7, 0, 0)}
_MACHINES = {"amd64": "X86-64", "arm64": "AArch64"}


def binaries(root: Path) -> list[Path]:
    """Returns the programs and libraries below `root`. The probes are neither."""
    return [each for each in sorted(root.rglob("*")) if _is_binary(each)]


def needed(binary: Path) -> set[str]:
    """Returns the libraries that it names, other than the system's."""
    names = re.findall(r"\(NEEDED\).*\[(.+)\]", _describe(binary))
    return {name for name in names if not _OF_THE_SYSTEM.fullmatch(name)}


def check(root: Path, architecture: Architecture) -> None:
    """Raises an error unless everything below `root` runs with the oldest glibc alone."""
    problems = [
        f"{binary.relative_to(root)} {problem}"
        for binary in binaries(root)
        for problem in _problems(binary, architecture, root)
    ]
    if problems:
        raise BuildError("\n".join(["the package would not run everywhere:", *problems]))


def _problems(binary: Path, architecture: Architecture, root: Path) -> list[str]:
    text, problems = _describe(binary), []
    if not re.search(rf"Machine:.*{_MACHINES[architecture.name]}", text):
        problems.append(f"is not for {architecture.name}")
    wanted = text.partition("Version needs section")[2]
    for family, version in re.findall(r"Name: (GLIBC|GCC)_(\S+)", wanted):
        if not version[0].isdigit() or tuple(map(int, version.split("."))) > _NEWEST[family]:
            problems.append(f"needs {family}_{version}")
    alignments = [int(each, 16) for each in re.findall(r"(?m)^ +LOAD .* (0x\w+)$", text)]
    if min(alignments) < architecture.largest_page:
        problems.append(f"does not load with pages of {architecture.largest_page} bytes")
    paths = ":".join(re.findall(r"\(R(?:UN)?PATH\).*\[(.+)\]", text)).split(":")
    # Root would load whatever a user put into such a folder of the build machine's.
    problems += [f"looks in {path}" for path in paths if path and not path.startswith("$ORIGIN")]
    folders = [Path(path.replace("$ORIGIN", str(binary.parent))) for path in paths if path]
    # A wheel counts on the system for zlib. The interpreter's RPATH holds for all that it loads.
    folders += [root / "lib"] * binary.parent.name.endswith(".libs")
    return problems + [
        f"needs {name}"
        for name in sorted(needed(binary))
        if not any((folder / name).exists() for folder in folders)
    ]


def _is_binary(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with open(path, "rb") as file:
        header = file.read(18)
    return header[:4] == b"\x7fELF" and header[16:] in (b"\2\0", b"\3\0")


def _describe(binary: Path) -> str:
    options = ["--wide", "--file-header", "--segments", "--dynamic", "--version-info"]
    return run("readelf", *options, binary)
