"""A QEMU guest with another Debian release, into which the deb is installed."""

import subprocess

from support.guest import Guest
from support.guest_image import base_image
from support.machine import CHECKOUT
from support.system_images import system_image

CGROUP_V1 = "systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1"


class SystemGuest(Guest):
    """It boots the release's own kernel, or else that one of the Debian 12 guest."""

    jobs = "/opt/jobs"

    def __init__(self, release, deb, folder, kernel=None, kernel_options=""):
        super().__init__(system_image(release), [], kernel or "6.1", folder)
        self.kernel_options = kernel_options
        self._deb = deb
        self._kernel_files = (base_image(), f"{kernel}.*") if kernel else (self._base, "*")

    def put(self, *files, into):
        places = [option for each in files for option in ("-C", each.parent, each.name)]
        with subprocess.Popen(["tar", "-c", *places], stdout=subprocess.PIPE) as archive:
            self.run("tar", "-xm", "--no-same-owner", "-C", into, stdin=archive.stdout)

    def install(self):
        self.put(CHECKOUT / "tests/jobs", self._deb, into="/opt")
        self.run("useradd", "bob")
        self.run("apt", "install", f"/opt/{self._deb.name}")
        self.run("systemctl", "enable", "--now", "rankwatch")

    def _boot_files(self):
        folder, version = self._kernel_files
        return [next(folder.glob(f"{name}-{version}")) for name in ("vmlinuz", "initrd.img")]
