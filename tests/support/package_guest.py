"""The Debian 12 guest with no service yet: 511e607 is in /opt/rankwatch, and packages beside it."""

import subprocess
import sys

from support.cache import cached
from support.debian import apt_options
from support.guest import Guest
from support.guest_image import RELEASE, checkout_disk
from support.machine import CHECKOUT
from support.requirements import unavailable

EARLIER_RELEASE = "511e607"
FILES = "/opt/rankwatch"
# As on a node, where an environment's folder comes last or not at all. The jobs need its `python`.
PATH = f"/usr/local/bin:/usr/sbin:/usr/bin:{FILES}/bin"
RPM = ["rpm", "rpm-common", "librpm9", "librpmio9", "libpopt0", "liblua5.3-0", "libgomp1"]
# What the rpm needs of RHEL 8, and its systemd's trigger on the folders of units.
SYSTEM_SPEC = """\
Name: system
Version: 8
Release: 1
Summary: Stands for the distribution
License: none
BuildArch: noarch
Provides: glibc = 2.28, libgcc_s.so.1()(64bit), /bin/sh
%description
%files
%transfiletriggerin -- /usr/lib/systemd/system /etc/systemd/system
systemctl daemon-reload
%transfiletriggerun -- /usr/lib/systemd/system /etc/systemd/system
systemctl daemon-reload
"""


class PackageGuest(Guest):
    def install(self):
        self.shell("echo force-unsafe-io > /etc/dpkg/dpkg.cfg.d/tests")
        self.run("systemctl", "mask", "--now", "systemd-oomd.socket", "systemd-oomd")
        self.shell(f"tar -xf {FILES}/rpm.tar -C / --keep-directory-symlink ./usr")
        self.run("rpm", "--install", f"{FILES}/system-8-1.noarch.rpm")

    def start(self, *argv, env=None, **options):
        return super().start(*argv, env={"PATH": PATH, **(env or {})}, **options)

    def service(self, name):
        return self.shell(f"systemctl show --value --property={name} rankwatch")

    def reloads(self):
        self.run("journalctl", "--sync")
        return int(self.shell(r"journalctl -q _PID=1 | grep -c 'Reloading\.$' || true"))


def package_disk(folder, files):
    tools = [_unpacked("rpm", RELEASE, RPM), _unpacked("libbpf0", "bullseye", ["libbpf0"])]
    return checkout_disk(_earlier_wheel(), folder, [*files, *tools, _system_rpm()])


def _earlier_wheel():
    def build(output, scratch):
        archive = subprocess.run(
            ["git", "archive", EARLIER_RELEASE], cwd=CHECKOUT, capture_output=True
        )
        if archive.returncode:
            unavailable(f"the commit {EARLIER_RELEASE}, which a shallow clone lacks")
        _run("tar", "-x", cwd=scratch, input=archive.stdout)
        _run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", output, scratch)

    return next(cached(f"wheel-{EARLIER_RELEASE}", build).glob("*.whl"))


def _system_rpm():
    def build(output, scratch):
        (scratch / "spec").write_text(SYSTEM_SPEC)
        _run("rpmbuild", "-bb", f"--define=_topdir {output}", scratch / "spec")

    return next(cached("system-rpm", build, SYSTEM_SPEC).glob("RPMS/*/*.rpm"))


def _unpacked(name, release, packages):
    """Returns an archive of the files in these packages of Debian's."""

    def build(output, scratch):
        apart = apt_options(release, scratch, "-oDir::State::Status=/dev/null")
        _run("apt-get", *apart, "download", *packages, cwd=scratch)
        for each in scratch.glob("*.deb"):
            _run("dpkg-deb", "--extract", each, scratch / "root")
        output.mkdir()
        _run("tar", "-cf", output / f"{name}.tar", "-C", scratch / "root", ".")

    return cached(f"unpacked-{name}", build, (release, packages)) / f"{name}.tar"


def _run(*command, **options):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
