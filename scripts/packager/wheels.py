"""Builds the wheel, and from it one for each architecture that carries libbpf."""

import re
import shutil
import sys
from pathlib import Path

from packager import elf, libbpf
from packager.common import CHECKOUT, GLIBC, Architecture, run
from packager.contents import add_component
from packager.interpreter import build_python


def plain_wheel(scratch: Path) -> Path:
    """Goes through a source distribution, so that the checkout's own probes stay as they are."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch, CHECKOUT)
    return next(scratch.glob("*.whl"))


def unpack_with_libbpf(plain: Path, architecture: Architecture, folder: Path) -> None:
    shutil.unpack_archive(plain, folder, "zip")
    carried = folder / "rankwatch/sources/bpf/lib"
    shutil.copytree(libbpf.libraries(architecture), carried)
    elf.check(folder, architecture)

    about = next(folder.glob("*.dist-info"))
    metadata = (about / "METADATA").read_text()
    version, licence = (
        re.findall(rf"(?m)^{field}: (.*)", metadata)[0]
        for field in ("Version", "License-Expression")
    )
    add_component(about / "licenses", "rankwatch", version, licence, "this project", [])
    (about / "METADATA").write_text(metadata.replace(licence, f"{licence} AND {libbpf.LICENCE}", 1))
    tag = f"py3-none-manylinux_{GLIBC[0]}_{GLIBC[1]}_{architecture.machine}"
    described = (about / "WHEEL").read_text().replace("py3-none-any", tag)
    (about / "WHEEL").write_text(described.replace("Purelib: true", "Purelib: false"))


def pack(unpacked: Path, scratch: Path) -> Path:
    run(build_python(), "-I", "-m", "wheel", "pack", "--dest-dir", scratch, unpacked)
    return next(scratch.glob("*.whl"))
