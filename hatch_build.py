"""Adds the units, the translations and the probes (compiled, and as C for bcc) to the wheel."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from babel.messages.mofile import write_mo
from babel.messages.pofile import read_po
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROBES = "rankwatch/sources/bpf/rankwatch.bpf.o"
SOURCES = "rankwatch/sources/bpf/bcc/c"
UNITS = "rankwatch/system"
LOCALES = "rankwatch/locales"
# Zig carries its own clang, so the object is the same whatever the build machine has.
COMPILER = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding"]
# -g emits the BTF that libbpf needs; v2 is the instruction set that every target kernel has.
FLAGS = ["-O2", "-g", "-mcpu=v2", "-fno-sanitize=all", "-fno-unwind-tables", "-Wall", "-c"]


class CompileProbes(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compile_probes(Path(self.root))
        copy_sources(Path(self.root))
        compile_translations(Path(self.root))
        for unit in Path(self.root, "systemd").glob("*.service"):
            shutil.copyfile(unit, Path(self.root, UNITS, unit.name))
        build_data["artifacts"] += [PROBES, f"{SOURCES}/*", f"{UNITS}/*.service", f"{LOCALES}/*"]


def compile_probes(checkout: Path) -> None:
    # A cache of its own, since the home folder may be read-only.
    with tempfile.TemporaryDirectory() as cache:
        subprocess.run(
            [*COMPILER, *FLAGS, "bpf/rankwatch.bpf.c", "-o", PROBES],
            cwd=checkout,
            env={**os.environ, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache},
            check=True,
        )


def copy_sources(checkout: Path) -> None:
    shutil.rmtree(checkout / SOURCES, ignore_errors=True)
    for_libbpf = shutil.ignore_patterns("libbpf_*", "*.bpf.c", "memory_samples.c")
    shutil.copytree(checkout / "bpf", checkout / SOURCES, ignore=for_libbpf)


def compile_translations(checkout: Path) -> None:
    for file in checkout.glob("po/*.po"):
        folder = checkout / LOCALES / file.stem / "LC_MESSAGES"
        folder.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as source, (folder / "rankwatch.mo").open("wb") as compiled:
            write_mo(compiled, read_po(source))


if __name__ == "__main__":
    compile_probes(Path(__file__).parent)
    copy_sources(Path(__file__).parent)
    compile_translations(Path(__file__).parent)
