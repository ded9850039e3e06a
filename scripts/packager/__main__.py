"""Builds the packages that were asked for, each with its list of contents, and the checksums."""

import argparse
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from packager import deb, image, libbpf, rpm, tree, wheels
from packager.common import ARCHITECTURES, CACHE, CHECKOUT, BuildError, write
from packager.contents import list_components
from packager.release import Release

LARGEST = 45_000_000
_FORMATS: dict[str, Callable[[Path, Release, Path], Path]] = {
    "deb": deb.build,
    "rpm": rpm.build,
    "image": image.build,
}
_KINDS = [*_FORMATS, "wheel"]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/package", description=__doc__)
    parser.add_argument("--kind", action="append", choices=_KINDS, help="default: all")
    parser.add_argument("--arch", action="append", choices=ARCHITECTURES, help="default: both")
    parser.add_argument("--revision", type=int, default=1, help="of the same version; default: 1")
    parser.add_argument("--output", type=Path, default=CHECKOUT / "dist", help="default: dist")
    arguments = parser.parse_args()
    os.umask(0o022)
    for folder in (arguments.output, CACHE):
        folder.mkdir(parents=True, exist_ok=True)
    # In the cache's file system, for hard links.
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        plain = wheels.plain_wheel(Path(scratch))
        for name in dict.fromkeys(arguments.arch or ARCHITECTURES):
            release = Release(plain.name.split("-")[1], arguments.revision, ARCHITECTURES[name])
            _build(plain, release, arguments.kind or _KINDS, Path(scratch, name), arguments.output)
    libbpf.copy_libelf_source(arguments.output)
    _write_checksums(arguments.output)


def _build(plain: Path, release: Release, kinds: list[str], scratch: Path, output: Path) -> None:
    unpacked, shared = scratch / "unpacked", scratch / "tree"
    wheels.unpack_with_libbpf(plain, release.architecture, unpacked)
    if _FORMATS.keys() & kinds:
        tree.lay_out(shared, unpacked, release.architecture)
    for kind in dict.fromkeys(kinds):
        (folder := scratch / kind).mkdir()
        if kind == "wheel":
            package, inside = wheels.pack(unpacked, folder), unpacked
        else:
            package, inside = _FORMATS[kind](shared, release, folder), folder / "root"
        if (size := package.stat().st_size) > LARGEST:
            raise BuildError(f"{package.name} has {size} bytes, and the limit is {LARGEST}")
        write(output / f"{package.name}.contents.tsv", list_components(inside))
        shutil.move(package, output / package.name)
        print(f"{output / package.name}  {size / 1e6:.1f} MB", flush=True)


def _write_checksums(output: Path) -> None:
    files = sorted([*output.glob("rankwatch[-_]*"), *output.glob("elfutils_*")])
    lines = [f"{hashlib.sha256(each.read_bytes()).hexdigest()}  {each.name}\n" for each in files]
    write(output / "SHA256SUMS", "".join(lines))


try:
    main()
except (BuildError, OSError) as error:
    sys.exit(f"scripts/package: {error}")
