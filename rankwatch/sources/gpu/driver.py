"""Whether it is worth starting the NVML helper, without loading anything of the driver."""

import os

NO_DRIVER = "no NVIDIA driver was found"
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
