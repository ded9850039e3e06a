"""Lays out the files that the deb, the rpm and the image share."""

import re
import shutil
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packager import elf, interpreter
from packager.common import GLIBC, PREFIX, PROJECT, Architecture, cached, link_tree, run, write
from packager.contents import add_component, list_components
from packager.interpreter import SITE_PACKAGES, build_python

_FOR_DEVELOPERS = {"gpu-test", "package", "test"}
_COMMAND = f"""#!{PREFIX}/python -I
import sys

from rankwatch.cli import main

sys.exit(main())
"""


def lay_out(root: Path, unpacked_wheel: Path, architecture: Architecture) -> None:
    prefix = root / PREFIX[1:]
    shutil.copytree(unpacked_wheel, prefix / SITE_PACKAGES)
    write(prefix / "bin/rankwatch", _COMMAND, 0o755)
    _compile(prefix)
    link_tree(_runtime(architecture), prefix)
    write(prefix / "CONTENTS", list_components(prefix))
    (root / "usr/bin").mkdir()
    (root / "usr/bin/rankwatch").symlink_to("../lib/rankwatch/bin/rankwatch")
    # Root runs all of it, so nobody else may write to any.
    run("chmod", "-R", "u=rwX,go=rX", root)


def _runtime(architecture: Architecture) -> Path:
    """Returns Python with the dependencies and the extras."""
    requirements = list(PROJECT["dependencies"])
    for extra, more in PROJECT["optional-dependencies"].items():
        requirements += [] if extra in _FOR_DEVELOPERS else more

    def build(prefix: Path) -> None:
        interpreter.add_interpreter(prefix, architecture)
        _add_dependencies(prefix, architecture, requirements)
        elf.check(prefix, architecture)
        _compile(prefix)

    steps = [Path(each) for each in (__file__, interpreter.__file__, elf.__file__)]
    return cached(f"runtime-{architecture.name}", build, requirements, *steps)


def _add_dependencies(prefix: Path, architecture: Architecture, requirements: list[str]) -> None:
    packages = prefix / SITE_PACKAGES
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, GLIBC[1] + 1))]
    run(
        build_python(), "-I", "-m", "pip", "install", "--target", packages, "--no-compile",
        "--only-binary=:all:", *(f"--platform={tag}_{architecture.machine}" for tag in tags),
        *requirements,
    )  # fmt: skip
    (packages / "bin/py-spy").rename(prefix / "bin/py-spy")
    shutil.rmtree(packages / "bin")
    for binary in elf.binaries(packages):
        # Those whose libraries were renamed for the wheel do not survive strip.
        if not elf.needed(binary) and not binary.parent.name.endswith(".libs"):
            run(f"{architecture.machine}-linux-gnu-strip", "--strip-unneeded", binary)
    for each in distributions(path=[str(packages)]):
        files = [Path(str(file.locate())) for file in each.files or []]
        texts = [file for file in files if re.match("LICEN[CS]E|COPYING|NOTICE", file.name)]
        add_component(prefix / "licenses", each.name, each.version, _licence(each), "pip", texts)


def _licence(distribution: Distribution) -> str:
    """Reads the three fields that can name it, the most exact first."""
    fields = distribution.metadata
    named = [*fields.get_all("License-Expression", []), *fields.get_all("License", [])]
    classified = [each for each in fields.get_all("Classifier", []) if each.startswith("License")]
    named += [each.rpartition(" :: ")[2] for each in classified]
    return next((each for each in named if "\n" not in each), "see its folder in licenses/")


def _compile(prefix: Path) -> None:
    """Makes bytecode that holds whatever times the installer gives the sources."""
    run(
        build_python(), "-I", "-m", "compileall", "-q", "-f", "--invalidation-mode=unchecked-hash",
        "-s", prefix, "-p", PREFIX, prefix / "lib",
    )  # fmt: skip
