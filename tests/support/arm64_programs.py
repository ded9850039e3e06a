"""What runs in the arm64 guest besides Debian: each CPython, PyTorch, NCCL, and compiled C."""

import shutil
import sys

from support.arm64_image import PYTHON, make_filesystem, run
from support.cache import cached, locked
from support.pythons import conda_python
from support.requirements import unavailable

RELEASES = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"]
# Its wheel for arm64 is built without CUDA. pip would pick the dependencies for the host.
TORCH = ["torch==2.9.1", "filelock", "typing-extensions", "sympy", "mpmath<1.4", "nvidia-nccl-cu13"]
ARM64_COMPILER = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu.2.28"]


def pythons():
    """The folder with pythons.img, which has RELEASE/bin/python, and with their headers."""
    return cached("arm64-pythons", _build_pythons, RELEASES)


def torch_disk():
    """It is a folder for PYTHONPATH."""
    return cached("arm64-torch", _build_torch, (PYTHON, TORCH)) / "torch.img"


def _build_pythons(output, scratch):
    if not shutil.which("micromamba"):
        unavailable("CPython for arm64 comes from conda-forge, through micromamba")
    for release in RELEASES:
        with locked("micromamba"):
            run(
                "micromamba", "create", "-qy", "-p", scratch / release, "-c", "conda-forge",
                "--platform", "linux-aarch64", "--no-pyc", f"python={release}",
                f"python_abi={release}=*_cp{release.replace('.', '')}",  # not free-threaded
            )  # fmt: skip
        shutil.copytree(scratch / release / f"include/python{release}", output / release)
    make_filesystem(scratch, output / "pythons.img")


def _build_torch(output, scratch):
    output.mkdir()
    # By the guest's release of Python, whose bytecode is then ready.
    run(
        conda_python(PYTHON), "-m", "pip", "install", "--quiet", "--target", scratch,
        "--platform=manylinux_2_28_aarch64", "--platform=manylinux_2_27_aarch64",
        "--platform=manylinux2014_aarch64", "--only-binary=:all:", "--no-deps", *TORCH,
    )  # fmt: skip
    make_filesystem(scratch, output / "torch.img")
