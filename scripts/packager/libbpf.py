"""Builds libbpf and the two libraries that it needs, with zig, for the oldest glibc.

They are three files, so that libelf can be replaced, as its licence asks. The other two have names
of their own, so that nothing else in the process takes them for the system's.
"""

import os
import re
import shutil
import sys
from pathlib import Path

from packager import debian
from packager.common import GLIBC, Architecture, cached, run, write
from packager.contents import add_component

_ZLIB, _LIBELF, _LIBBPF = "libz-rankwatch.so", "libelf-rankwatch.so", "libbpf.so.1"
# Source package: the licence that we take it under, and the files with its text.
_LICENCES = {
    "libbpf": ("BSD-2-Clause", ["LICENSE", "LICENSE.BSD-2-Clause"]),
    "elfutils": ("LGPL-3.0-or-later", ["COPYING-LGPLV3", "COPYING"]),
    "zlib": ("Zlib", ["LICENSE"]),
}
LICENCE = " AND ".join(licence for licence, _ in _LICENCES.values())
# What elfutils' configure finds of glibc and clang.
_FEATURES = [
    "_GNU_SOURCE", "HAVE_DECL_MEMPCPY", "HAVE_DECL_MEMRCHR", "HAVE_DECL_POWEROF2",
    "HAVE_DECL_RAWMEMCHR", "HAVE_DECL_REALLOCARRAY", "HAVE_ERROR_H", "HAVE_FALLTHROUGH",
    "HAVE_MREMAP", "HAVE_VISIBILITY",
]  # fmt: skip


def libraries(architecture: Architecture) -> Path:
    """Returns a folder with the libraries and their licences."""
    versions = {name: debian.source_version(name) for name in _LICENCES}

    def build(folder: Path) -> None:
        folder.mkdir()
        trees = {name: debian.source(name) / "tree" for name in _LICENCES}
        _compile(folder, architecture, **trees)
        for name, (licence, files) in _LICENCES.items():
            texts = [trees[name] / each for each in files]
            origin = f"Debian {debian.RELEASE}, source"
            add_component(folder / "licenses", name, versions[name], licence, origin, texts)

    return cached(f"libbpf-{architecture.name}", build, Path(__file__), versions)


def copy_libelf_source(output: Path) -> None:
    """Whoever passes the packages on has to offer it."""
    for file in debian.source("elfutils").glob("elfutils_*"):
        shutil.copyfile(file, output / file.name)


def _compile(
    folder: Path, architecture: Architecture, libbpf: Path, elfutils: Path, zlib: Path
) -> None:
    scratch = folder.parent
    cache = str(scratch / "zig")

    def library(name: str, *arguments: object) -> None:
        run(
            sys.executable, "-m", "ziglang", "cc",
            "-target", f"{architecture.machine}-linux-gnu.{GLIBC[0]}.{GLIBC[1]}",
            "-O2", "-s", "-w", "-shared", "-fPIC", "-fno-sanitize=all", f"-I{zlib}",
            f"-Wl,-soname,{name},-rpath,$ORIGIN,-z,defs,-Bsymbolic", *arguments, "-o", name,
            cwd=folder,
            env=os.environ | {f"ZIG_{kind}_CACHE_DIR": cache for kind in ("GLOBAL", "LOCAL")},
        )  # fmt: skip

    library(_ZLIB, *sorted(zlib.glob("*.c")), "-DHAVE_UNISTD_H")

    defined = "".join(f"#define {name} 1\n" for name in _FEATURES)
    write(scratch / "config.h", f"{defined}#include <eu-config.h>\n")
    makefile = (elfutils / "libelf/Makefile.am").read_text()
    listed = makefile.partition("libelf_a_SOURCES =")[2].partition("\n\n")[0]
    library(
        _LIBELF, "-DHAVE_CONFIG_H", f"-I{scratch}", f"-I{elfutils}/lib", f"-I{elfutils}/libelf",
        *(elfutils / "libelf" / name for name in re.findall(r"\w+\.c", listed)),
        elfutils / "lib/eu-search.c", _ZLIB,
    )  # fmt: skip

    library(
        _LIBBPF, "-D_LARGEFILE64_SOURCE", "-D_FILE_OFFSET_BITS=64", "-fvisibility=hidden",
        f"-I{libbpf}/include", f"-I{libbpf}/include/uapi", f"-I{elfutils}/libelf",
        *sorted(libbpf.glob("src/*.c")), _LIBELF, _ZLIB,
    )  # fmt: skip
