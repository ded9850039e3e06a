"""Builds the disks of the arm64 guest without running any arm64 program.

Packages are only unpacked, since their scripts would need an emulator for user programs. What
those scripts do, and the tests need, is done here.
"""

import re
import shutil
import subprocess
from pathlib import Path

from support.cache import cached
from support.debian import apt_options

RELEASE, PYTHON = "trixie", "3.13"
KERNEL = "linux-image-arm64-16k"
PACKAGES = [
    "?essential", "apt", "systemd", "dbus", "procps", "openssh-server", "python3", "libbpf1",
    "busybox-static", "libstdc++6",
]  # fmt: skip
MODULES = ["virtio_pci", "virtio_blk", "virtio_net", "virtio_rng", "crc32c_generic", "ext4"]
# There is no udev, which is slow to emulate, so this also does its work. Each further disk is
# mounted under /opt, by its serial number.
INIT = """#!/busybox sh
/busybox mkdir -p /bin /dev /sys /root
/busybox --install -s /bin
mount -t devtmpfs dev /dev
mount -t sysfs sys /sys
for module in /modules/*; do insmod $module; done
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
mount -t ext4 /dev/vda /root
for disk in /sys/block/vd[b-z]; do
    mkdir /root/opt/$(cat $disk/serial)
    mount -r -t ext4 /dev/${disk##*/} /root/opt/$(cat $disk/serial)
done
exec switch_root /root /usr/lib/systemd/systemd
"""
FOLDERS = ["mnt", "opt", "usr/local/bin"]
FILES = {
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/machine-id": "a" * 32 + "\n",
    "etc/passwd": "root:*:0:0::/root:/bin/bash\n",
    "etc/group": "root:x:0:\n",
    "etc/ssh/sshd_config": "HostKey /etc/ssh/key\nAuthorizedKeysFile /etc/ssh/key.pub\n"
    "MaxSessions 100\nSetEnv PATH=/usr/sbin:/usr/bin OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo\n",
    "etc/systemd/system/multi-user.target.wants/ready.service": Path("../ready.service"),
    "etc/systemd/system/ready.service": "[Unit]\nWants=ssh.service\nAfter=ssh.service\n"
    "[Service]\nExecStart=echo guest is ready\nStandardOutput=tty\n",
    "etc/systemd/system/getty.target": Path("/dev/null"),
    "usr/bin/awk": Path("mawk"),
    "usr/bin/python": Path("python3"),
}


def arm64_base():
    """The folder with root.img, vmlinuz, initrd.img and an ssh key."""
    return cached("arm64", _build_base, (RELEASE, KERNEL, PACKAGES, MODULES, INIT, FOLDERS, FILES))


def _build_base(output, scratch):
    root, kernel = scratch / "root", scratch / "kernel"
    output.mkdir()
    system, image = _download(scratch)
    # This one has the links from /bin and /lib into /usr.
    for package in sorted(system, key=lambda each: not each.name.startswith("base-files_")):
        run("dpkg-deb", "--extract", package, root)
    _list_as_installed(system, root / "var/lib/dpkg")
    for name in FOLDERS:
        (root / name).mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            (root / name).symlink_to(content)
        else:
            (root / name).write_text(content)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", output / "key")
    for key in output.glob("key*"):
        shutil.copy(key, root / "etc/ssh")
    make_filesystem(root, output / "root.img")

    run("dpkg-deb", "--extract", image, kernel)
    next(kernel.glob("boot/vmlinuz-*")).rename(output / "vmlinuz")
    (output / "initrd.img").write_bytes(_initrd(kernel, root, scratch / "initrd"))


def _download(scratch):
    """Returns the system's packages, and the kernel's."""
    for_arm64 = ["-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]
    apart = apt_options(RELEASE, scratch, "-oDir::State::status=/dev/null", *for_arm64)
    run("apt-get", *apart, "install", "-y", "--download-only", "--no-install-recommends", *PACKAGES)
    needs = run("apt-cache", *apart, "depends", KERNEL).decode()
    run("apt-get", *apart, "download", re.search(r"linux-image-\d\S+", needs)[0], cwd=scratch)
    return list(scratch.glob("archives/*.deb")), next(scratch.glob("*.deb"))


def _list_as_installed(packages, database):
    """So that apt finds there what another package depends on."""
    fields = [run("dpkg-deb", "--field", each).decode() for each in packages]
    database.mkdir(parents=True, exist_ok=True)
    (database / "status").write_text(
        "\n".join(f"{each}Status: install ok installed\n" for each in fields)
    )


def _initrd(kernel, root, tree):
    (release,) = [each.name for each in (kernel / "usr/lib/modules").iterdir()]
    (kernel / "lib").symlink_to("usr/lib")
    run("depmod", "--basedir", kernel, release)
    steps = run("modprobe", "-d", kernel, "-S", release, "--show-depends", "--all", *MODULES)
    (tree / "modules").mkdir(parents=True)
    for order, module in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", steps.decode()))):
        (tree / f"modules/{order:02}.ko").write_bytes(run("xz", "-dc", module))
    shutil.copy(root / "usr/bin/busybox", tree)
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    names = "".join(f"{each.relative_to(tree)}\n" for each in sorted(tree.rglob("*")))
    return run("cpio", "--quiet", "-o", "-H", "newc", cwd=tree, input=names.encode())


def make_filesystem(tree, image):
    run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", tree, image, "4G")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout
