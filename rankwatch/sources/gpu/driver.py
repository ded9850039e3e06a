"""What can be known of NVIDIA's driver without loading its library."""

import contextlib
import os
import re
from pathlib import Path

from rankwatch.model.messages import msg

NO_DRIVER = msg("no NVIDIA driver was found")
GPUS_FOLDER = Path("/proc/driver/nvidia/gpus")
_LIBRARY = "libnvidia-ml.so.1"
_DEFAULT_FOLDERS = ("/usr/lib", "/usr/lib64", f"/usr/lib/{os.uname().machine}-linux-gnu")


def may_have_driver() -> bool:
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *_DEFAULT_FOLDERS]
    files = ["/dev/nvidiactl", *(os.path.join(folder, _LIBRARY) for folder in folders)]
    if any(map(os.path.exists, files)):
        return True
    try:
        with open("/etc/ld.so.cache", "rb") as known:
            return _LIBRARY.encode() in known.read()
    except OSError:
        return False


def lists_gpus() -> bool:
    """Whether the driver says which GPU each device file is. WSL and some containers lack that."""
    return GPUS_FOLDER.exists()


def addresses_of(files: list[str]) -> list[str]:
    """Returns the PCI addresses of the GPUs with these device files, or none if any is unknown.

    It can block, since the driver takes its lock to answer.
    """
    known = {}
    for information in GPUS_FOLDER.glob("*/information"):
        with contextlib.suppress(OSError):
            if minor := re.search(rb"^Device Minor:\s*(\d+)", information.read_bytes(), re.M):
                known[f"/dev/nvidia{int(minor[1])}"] = information.parent.name
    return sorted(known[file] for file in files) if known.keys() >= set(files) else []
