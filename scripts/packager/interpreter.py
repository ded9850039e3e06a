"""Takes a Python from conda-forge, with only the libraries that its modules need."""

import json
import os
import shutil
from pathlib import Path

from packager import elf
from packager.common import ARCHITECTURES, PREFIX, Architecture, cached, run, write
from packager.contents import add_component

VERSION = "3.12"
PYTHON = f"python{VERSION}"
SITE_PACKAGES = f"lib/{PYTHON}/site-packages"
_UNUSED = shutil.ignore_patterns(
    "site-packages", "__pycache__", "config-*", "*.orig", "test", "_test*", "xx*", "_xx*",
    "_ctypes_test*", "ensurepip", "venv", "lib2to3", "pydoc_data", "idlelib", "tkinter",
    "_tkinter*", "turtle*", "curses", "_curses*", "readline*", "nis.*", "_crypt.*",
)  # fmt: skip


def build_python() -> Path:
    """Returns the same Python for this machine, which has pip and compiles the bytecode."""
    native = next(each for each in ARCHITECTURES.values() if each.machine == os.uname().machine)
    return _environment(native) / "bin" / PYTHON


def add_interpreter(prefix: Path, architecture: Architecture) -> None:
    environment = _environment(architecture)
    shutil.copytree(environment / "lib" / PYTHON, prefix / "lib" / PYTHON, ignore=_UNUSED)
    # SELinux lets systemd start it as an ordinary service only from a folder of this name.
    (prefix / "bin").mkdir()
    shutil.copy(environment / "bin" / PYTHON, prefix / "bin")
    taken, waiting = {f"bin/{PYTHON}"}, elf.binaries(prefix)
    while waiting:
        binary = waiting.pop()
        run(f"{architecture.machine}-linux-gnu-strip", "--strip-unneeded", binary)
        for library in {f"lib/{name}" for name in elf.needed(binary)} - taken:
            taken.add(library)
            waiting.append(Path(shutil.copy(environment / library, prefix / library)))

    # Started through a link with this file beside it, Python takes that folder as its prefix. It
    # ignores PYTHONHOME, PYTHONPATH and the user's packages, which are the job's.
    paths = [f"lib/{PYTHON}", f"lib/{PYTHON}/lib-dynload", SITE_PACKAGES]
    write(prefix / "python._pth", "".join(f"{path}\n" for path in paths))
    (prefix / "python").symlink_to(f"bin/{PYTHON}")

    for file in environment.glob("conda-meta/*.json"):
        record = json.loads(file.read_text())
        if taken & set(record["files"]):
            about = (record["name"], record["version"], record["license"], "conda-forge")
            texts = (environment / "licenses" / record["name"]).rglob("*")
            add_component(prefix / "licenses", *about, filter(Path.is_file, texts))


def _environment(architecture: Architecture) -> Path:
    def create(folder: Path) -> None:
        # One build of SQLite needs ICU, which is larger than Python.
        write(settings := folder.parent / "settings.yml", 'pinned_packages: ["icu<0.1"]\n')
        # OpenSSL reads its settings from the prefix, so that must not be the build machine's.
        run(
            "micromamba", "create", "--yes", "--prefix", folder, "--relocate-prefix", PREFIX,
            "--platform", architecture.conda, "--channel", "conda-forge", "--override-channels",
            "--no-pyc", f"python={VERSION}", "pip", "wheel",
            env=os.environ | {"MAMBARC": str(settings)},
        )  # fmt: skip
        for file in folder.glob("conda-meta/*.json"):
            record = json.loads(file.read_text())
            if (texts := Path(record["extracted_package_dir"], "info/licenses")).exists():
                shutil.copytree(texts, folder / "licenses" / record["name"])

    return cached(f"conda-{architecture.name}", create, VERSION, PREFIX)
