"""Makes the guest's kernel log a line as NVIDIA's driver does, through driver_log.c."""

import shlex
import shutil
import subprocess
from pathlib import Path

from support.cache import cached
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
    """Built here and cached, since compiling under emulation is slow."""
    return cached("driver_log", _build, (base_image().name, SOURCE.read_text())) / "driver_log.ko"


def _build(work, scratch):
    image = base_image() / "root.img"
    (scratch / "lib").mkdir()
    for folder, target in (("/usr/src", ""), (f"/usr/lib/linux-kbuild-{KERNEL}", "lib")):
        _run("debugfs", "-R", f"rdump {folder} {scratch / target}", image)
    (common,) = scratch.glob(f"src/linux-headers-{KERNEL}.*-common")
    (headers,) = scratch.glob(f"src/linux-headers-{KERNEL}.*-amd64")
    work.mkdir()
    shutil.copy(SOURCE, work)
    (work / "Kbuild").write_text("obj-m := driver_log.o\n")
    # The Makefile beside the headers includes this one by its path in the guest.
    _run("make", "-C", headers, "-f", common / "Makefile", f"M={work}", "modules")


def _run(*command):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
