"""Builds the disks of the test guest: a cached Debian system, this checkout, and PyTorch."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from support.cache import cached

# Nothing of the project is imported, so that scripts/test can run this while it installs that.
CHECKOUT = Path(__file__).resolve().parents[2]
RELEASE = "bookworm"
PYTHON = "3.11"
SITE_PACKAGES = f"lib/python{PYTHON}/site-packages"
PACKAGES = [
    "systemd", "systemd-sysv", "systemd-oomd", "dbus", "dbus-user-session", "libpam-systemd",
    "udev", "kmod", "procps", "python3", "libbpf1", "initramfs-tools", "openssh-server",
    "earlyoom", "numactl", "runc", "slurmd", "slurmctld", "slurm-client", "munge",
    "python3-bpfcc", "linux-headers-cloud-amd64", "linux-image-cloud-amd64",
    "linux-image-6.12-cloud-amd64",
]  # fmt: skip
CLUSTER_PACKAGES = [
    "containerd", "containernetworking-plugins", "iproute2", "slurmdbd", "mariadb-server",
]  # fmt: skip
TORCH = ["torch==2.13.0", "numpy", "transformers==5.27.1", "accelerate==1.16.0"]
FILES = {
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n/dev/vdb /opt/rankwatch ext4 ro 0 0\n",
    "etc/systemd/network/qemu.network": "[Match]\nType=ether\n[Network]\nAddress=10.0.2.15/24\n"
    "LinkLocalAddressing=no\nIPv6AcceptRA=no\n",
    "etc/ssh/sshd_config.d/tests.conf": "MaxSessions 100\nAuthorizedKeysFile /etc/ssh/tests.pub\n",
    "etc/environment": "PATH=/opt/rankwatch/bin:/opt/torch/bin:/usr/sbin:/usr/bin\n"
    "OMP_NUM_THREADS=1\nGLOO_SOCKET_IFNAME=lo\n",
    "etc/systemd/system/ready.service": "[Unit]\nAfter=ssh.service systemd-logind.service "
    "systemd-user-sessions.service network-online.target\nWants=network-online.target\n"
    "[Service]\nExecStartPre=-mount -r /dev/vdc /opt/torch\n"  # that disk is optional
    "ExecStart=echo guest is ready\nStandardOutput=tty\n"
    "[Install]\nWantedBy=multi-user.target\n",
}
CONFIGURE = """
useradd --create-home --shell /bin/bash alice
useradd --create-home --shell /bin/bash bob
mkdir /opt/rankwatch /opt/torch
systemctl enable systemd-networkd ready
systemctl disable earlyoom systemd-oomd systemd-oomd.socket munge slurmd slurmctld
systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer e2scrub_reap.service \
    fstrim.timer dpkg-db-backup.timer serial-getty@ttyS0.service getty.target
"""


def base_image():
    """The folder with root.img, the kernels and an ssh key; built once for each recipe."""
    return cached("guest", _build_base, (RELEASE, PACKAGES, FILES, CONFIGURE))


def cluster_image():
    """The same with a container runtime, and with Slurm's accounting."""
    left_out = ("python3-bpfcc", "linux-headers-cloud-amd64", "linux-image-cloud-amd64")
    packages = [each for each in PACKAGES if each not in left_out] + CLUSTER_PACKAGES
    configure = CONFIGURE + "systemctl disable containerd mariadb slurmdbd\n"
    build = partial(_build_base, packages=packages, configure=configure)
    return cached("cluster", build, (RELEASE, packages, FILES, configure))


def torch_disk():
    """A disk for /opt/torch, which no test in CI needs."""
    return cached("torch", _build_torch, (PYTHON, TORCH)) / "torch.img"


def checkout_disk(wheel, folder, libraries=(), extra="metrics"):
    """A disk for /opt/rankwatch: an environment with the wheel installed, and the test jobs."""
    tree = folder / "tree"
    _make_environment(tree, "/opt/rankwatch", [f"{wheel}[{extra}]"])
    shutil.copytree(CHECKOUT / "tests/jobs", tree / "jobs")
    for each in libraries:
        shutil.copy(each, tree)
    _make_filesystem(tree, folder / "checkout.img", "768M")
    return folder / "checkout.img"


def _build_base(output, scratch, packages=PACKAGES, configure=CONFIGURE):
    root = scratch / "root"
    output.mkdir()
    apt_options = _output("apt-config", "dump").splitlines()
    _run(
        "mmdebstrap", "--variant=apt", f"--include={','.join(packages)}",
        *(f"--aptopt={line}" for line in apt_options if line.startswith("Acquire::Check-")),
        RELEASE, root, *apt_sources(),
    )  # fmt: skip
    for name, text in FILES.items():
        (root / name).write_text(text)
    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", output / "key")
    shutil.copy(output / "key.pub", root / "etc/ssh/tests.pub")
    _run("chroot", root, "sh", "-ec", configure)
    for boot_file in [*root.glob("boot/vmlinuz-*"), *root.glob("boot/initrd.img-*")]:
        shutil.move(boot_file, output)
    _make_filesystem(root, output / "root.img", "12G")


def _build_torch(output, scratch):
    output.mkdir()
    _make_environment(scratch / "tree", "/opt/torch", TORCH)
    _make_filesystem(scratch / "tree", output / "torch.img", "12G")


def apt_sources():
    """This machine's Debian mirrors, or mmdebstrap's defaults on another distribution."""
    targets = _output(
        "apt-get", "indextargets", "--format", "deb $(REPO_URI) $(RELEASE) $(COMPONENT)",
        "Origin: Debian", "Component: main",
    )  # fmt: skip
    return sorted({line for line in targets.splitlines() if f" {RELEASE}" in line})


def _make_environment(tree, mount_point, requirements):
    """Lays out a virtual environment from the host, since pip is slow under emulation."""
    packages = tree / SITE_PACKAGES
    _run(
        sys.executable, "-m", "pip", "install", "--quiet", "--target", packages,
        "--python-version", PYTHON, "--only-binary=:all:", *requirements,
    )  # fmt: skip
    (tree / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    (packages / "bin").rename(tree / "bin")
    for script in (tree / "bin").iterdir():
        first_line, _, rest = script.read_bytes().partition(b"\n")
        if first_line.startswith(b"#!") and b"python" in first_line:
            script.write_bytes(f"#!{mount_point}/bin/python\n".encode() + rest)
    (tree / "bin/python").symlink_to(f"/usr/bin/python{PYTHON}")


def _make_filesystem(tree, image, size):
    _run("mke2fs", "-q", "-t", "ext4", "-d", tree, image, size)


def _run(*command):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


if __name__ == "__main__":
    base_image()
