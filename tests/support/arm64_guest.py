"""The QEMU guest with Debian 13 on arm64, whose pages have 16 KiB."""

import subprocess
import threading

from support.guest import MEMORY_MIB, NUMA_NODES, Guest
from support.machine import free_port
from support.system_guest import SystemGuest

DROP_IN = "/run/systemd/system/rankwatch.service.d/calls.conf"
PROCESSOR = "neoverse-n1"
# Each process that a boot starts is slow to emulate.
UNNEEDED = [
    "modprobe@.service", "systemd-modules-load.service", "systemd-remount-fs.service",
    "systemd-random-seed.service", "systemd-journal-catalog-update.service",
    "systemd-logind.service", "dev-hugepages.mount", "dev-mqueue.mount", "run-lock.mount",
    "sys-kernel-debug.mount", "tmp.mount", "timers.target",
]  # fmt: skip
KERNEL_OPTIONS = "console=ttyAMA0 quiet mitigations=off norandmaps"
KERNEL_OPTIONS += "".join(f" systemd.mask={unit}" for unit in UNNEEDED)


class Arm64Guest(SystemGuest):
    """`disks` are by the names of their folders under /opt, and `deb` is installed."""

    def __init__(self, base, disks, deb, folder):
        Guest.__init__(self, base, disks, "arm64", folder)
        self._deb = deb
        self.settings = {}

    def configure(self, **settings):
        """Restarts the service if they differ from the last. `call_probes` may be among them."""
        if settings == self.settings:
            return
        self.settings, rest = None, dict(settings)
        service = f"[Service]\nEnvironment=RANKWATCH_CALL_PROBES={rest.pop('call_probes', '')}"
        lines = "".join(f"{name} = {value}\n" for name, value in rest.items())
        self.shell(
            f"mkdir -p /etc/rankwatch $(dirname {DROP_IN}); echo '{service}' > {DROP_IN};"
            f"echo '{lines}' > /etc/rankwatch/config.toml;"
            "systemctl daemon-reload; systemctl restart rankwatch"
        )
        self.settings = settings

    def _boot(self):
        self._booted = threading.Semaphore(0)
        self.console = []
        self._port = free_port()
        options = []
        for node in range(NUMA_NODES):
            options += [
                "-object",
                f"memory-backend-ram,id=m{node},size={MEMORY_MIB // NUMA_NODES}M",
            ]
            options += ["-numa", f"node,cpus={node},memdev=m{node}"]
        for name, disk in {"root": self._base / "root.img", **self._disks}.items():
            options += ["-drive", f"file={disk},format=raw,if=none,snapshot=on,id={name}"]
            options += ["-device", f"virtio-blk-pci,drive={name},serial={name}"]
        self._qemu = subprocess.Popen(
            [
                "setpriv", "--pdeathsig", "KILL",
                "qemu-system-aarch64", "-accel", "tcg,thread=multi", "-cpu", PROCESSOR,
                "-smp", f"{NUMA_NODES},sockets={NUMA_NODES}", "-m", str(MEMORY_MIB), *options,
                "-M", "virt", "-nodefaults", "-display", "none", "-serial", "stdio",
                "-kernel", self._base / "vmlinuz", "-initrd", self._base / "initrd.img",
                "-append", f"{KERNEL_OPTIONS} {self.kernel_options}",
                "-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self._port}-:22",
                "-device", "virtio-net-pci,netdev=net,romfile=", "-device", "virtio-rng-pci",
            ],
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        self._follower = threading.Thread(target=self._follow_console, daemon=True)
        self._follower.start()
        self._await_boot()
