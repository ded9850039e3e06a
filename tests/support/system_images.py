"""Builds guests of other Debian releases, with nothing of rankwatch in them."""

import shutil
import subprocess
from functools import partial

from support.cache import cached
from support.debian import mirror_of
from support.guest_image import FILES, base_image

COMMON = [
    "systemd", "systemd-sysv", "dbus", "dbus-user-session", "libpam-systemd", "udev", "kmod",
    "procps", "python3", "initramfs-tools", "openssh-server", "linux-image-cloud-amd64",
]  # fmt: skip
PACKAGES = {
    "bullseye": [*COMMON, "libbpf0", "python3-bpfcc", "linux-headers-cloud-amd64"],
    "trixie": COMMON,
}
OWN_FILES = {name: text for name, text in FILES.items() if name != "etc/fstab"}
OWN_FILES["etc/fstab"] = "/dev/vda / ext4 defaults 0 0\n"
OWN_FILES["etc/environment"] = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n"
CONFIGURE = """
useradd --create-home --shell /bin/bash alice
ln -s python3 /usr/bin/python
systemctl enable systemd-networkd ready
systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer e2scrub_reap.service \
    fstrim.timer serial-getty@ttyS0.service getty.target
"""


def system_image(release):
    """The folder with root.img, the kernel and an ssh key, as `base_image` has them."""
    recipe = (PACKAGES[release], OWN_FILES, CONFIGURE, base_image().name)
    return cached(f"system-{release}", partial(_build, release), recipe)


def _build(release, output, scratch):
    root = scratch / "root"
    output.mkdir()
    _run(
        "mmdebstrap", "--variant=apt", f"--include={','.join(PACKAGES[release])}",
        '--aptopt=Acquire::Check-Valid-Until "false"', "--dpkgopt=force-unsafe-io",
        "--dpkgopt=path-exclude=/usr/share/man/*", "--dpkgopt=path-exclude=/usr/share/locale/*",
        release, root, mirror_of(release),
    )  # fmt: skip
    for name, text in OWN_FILES.items():
        (root / name).write_text(text)
    for name in ("key", "key.pub"):
        shutil.copy(base_image() / name, output)
    shutil.copy(output / "key.pub", root / "etc/ssh/tests.pub")
    _run("chroot", root, "sh", "-ec", CONFIGURE)
    for boot_file in [*root.glob("boot/vmlinuz-*"), *root.glob("boot/initrd.img-*")]:
        shutil.move(boot_file, output)
    _run("mke2fs", "-q", "-t", "ext4", "-d", root, output / "root.img", "6G")


def _run(*command):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
