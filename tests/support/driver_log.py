"""Makes the guest's kernel log a line as NVIDIA's driver does, through driver_log.c."""

import hashlib
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.guest_image import base_image

SOURCE = Path(__file__).with_suffix(".c")
KERNEL = "6.1"  # the only one whose headers are in the image
PARAMETER = "/sys/module/driver_log/parameters/text"


def log_xid(guest, pci, text):
    """On the other kernels root writes the line, as in a drill."""
    line = f"NVRM: Xid (PCI:{pci}): {text}\n"
    if guest.kernel == KERNEL:
        log_as_the_driver(guest, line)
    else:
        guest.shell(f"printf %s {shlex.quote(line)} > /dev/kmsg")


def log_as_the_driver(guest, text):
    with open(_module(), "rb") as module:
        load = "{ cat > /run/driver_log.ko; insmod /run/driver_log.ko; }"
        # One write, which bash's own printf does not promise.
        script = f"test -e {PARAMETER} || {load}; /bin/echo -n {shlex.quote(text)} > {PARAMETER}"
        guest.shell(script, stdin=module)


def _module():
    """Built here and kept beside the image, since compiling under emulation is slow."""
    base = base_image()
    module = base / f"driver_log-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}.ko"
    if not module.exists():
        with tempfile.TemporaryDirectory(dir=base) as scratch:
            _build(base / "root.img", Path(scratch)).rename(module)
    return module


def _build(image, scratch):
    (scratch / "lib").mkdir()
    for folder, target in (("/usr/src", ""), (f"/usr/lib/linux-kbuild-{KERNEL}", "lib")):
        _run("debugfs", "-R", f"rdump {folder} {scratch / target}", image)
    (common,) = scratch.glob(f"src/linux-headers-{KERNEL}.*-common")
    (headers,) = scratch.glob(f"src/linux-headers-{KERNEL}.*-amd64")
    (work := scratch / "module").mkdir()
    shutil.copy(SOURCE, work)
    (work / "Kbuild").write_text("obj-m := driver_log.o\n")
    # The Makefile beside the headers includes this one by its path in the guest.
    _run("make", "-C", headers, "-f", common / "Makefile", f"M={work}", "modules")
    return work / "driver_log.ko"


def _run(*command):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
