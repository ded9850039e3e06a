"""The QEMU guest, where tests may use the whole node: systemd, cgroups, OOM kills, other users."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

from support.guest_image import base_image, checkout_disk, torch_disk
from support.machine import CHECKOUT, Machine, Started, free_port
from support.newest_kernel import newest_kernel

MEMORY_MIB = 2048
NUMA_NODES = 2
# With four and with five levels of page tables.
PROCESSORS = {"6.1": "Nehalem", "6.12": "Nehalem,+la57", "newest": "Nehalem"}
# How long a kernel that has begun to crash gets to say why.
LAST_WORDS = 3
KERNEL_OPTIONS = (
    "root=/dev/vda rw console=ttyS0 quiet mitigations=off no_timer_check"
    " tsc=reliable clocksource=tsc"  # the HPET is slow to emulate
    " norandmaps"  # QEMU reuses its translation of a library only at the same address
)
DROP_IN = "/etc/systemd/system/rankwatch.service.d"
CRASH = r"Oops: |int3: |Kernel panic"


class EmulatorFault(Exception):
    """With two threads, QEMU 7.2 and 10.0 now and then run a stale translation of kernel code that
    is being patched, and the guest dies of "Oops: int3". Turning any tracepoint on and off in a
    loop shows it within minutes, without rankwatch. One thread would double the tests' time.
    """


class Guest(Machine):
    jobs = "/opt/rankwatch/jobs"
    cpus = NUMA_NODES
    memory_mib = MEMORY_MIB
    counts_instructions = False  # then each takes a nanosecond on its clock, whatever the host does
    latest = None  # to have been started

    def __init__(self, base, disks, kernel, folder):
        self.kernel = kernel
        self.kernel_options = ""
        self._base, self._disks, self._folder = base, disks, Path(folder)
        self._logins = {}
        self._qemu = None
        self.console = []

    def start_afresh(self):
        Guest.latest = self
        for retries in (2, 1, 0):
            self.stop()
            try:
                self._boot()
                return self.install()
            except AssertionError:
                if not retries or not self.met_emulator_fault():
                    raise
        return None

    def met_emulator_fault(self):
        crashes = [line for line in self.console if re.search(CRASH, line)]
        return bool(crashes) and "int3" in crashes[0]

    def _boot_files(self):
        if self.kernel == "newest":
            return newest_kernel(self._base)
        names = ("vmlinuz", "initrd.img")
        return [next(self._base.glob(f"{name}-{self.kernel}.*")) for name in names]

    def _boot(self):
        base, kernel = self._base, self.kernel
        image, initrd = self._boot_files()
        self._booted = threading.Semaphore(0)
        self.console = []
        self._port = free_port()
        cores = self.cpus // NUMA_NODES
        numa = [
            option
            for node in range(NUMA_NODES)
            for option in (
                "-object", f"memory-backend-ram,id=m{node},size={self.memory_mib // NUMA_NODES}M",
                "-numa", f"node,cpus={node * cores}-{(node + 1) * cores - 1},memdev=m{node}",
            )
        ]  # fmt: skip
        disks = [
            option
            for disk in self._disks
            for option in ("-drive", f"file={disk},format=raw,if=virtio,readonly=on")
        ]
        accelerator = ["tcg", "-icount", "0"] if self.counts_instructions else ["tcg,thread=multi"]
        options = f"{KERNEL_OPTIONS} {self.kernel_options}"
        if self.counts_instructions:  # QEMU then garbles the flags after the kernel's cmpxchg16b
            options += " clearcpuid=cx16"
        # Emulated, because KVM is missing or unusable in many CI machines.
        self._qemu = subprocess.Popen(
            [
                "setpriv", "--pdeathsig", "KILL",
                "qemu-system-x86_64", "-accel", *accelerator, "-cpu", PROCESSORS[kernel],
                "-smp", f"{self.cpus},sockets={NUMA_NODES}", "-m", str(self.memory_mib), *numa,
                "-nodefaults", "-display", "none", "-serial", "stdio",
                "-kernel", image, "-initrd", initrd,
                "-append", options,
                "-drive", f"file={base}/root.img,format=raw,if=virtio,snapshot=on",
                *disks,
                "-nic", f"user,model=virtio,restrict=on,hostfwd=tcp:127.0.0.1:{self._port}-:22",
                "-device", "virtio-rng-pci",
            ],
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        self._follower = threading.Thread(target=self._follow_console, daemon=True)
        self._follower.start()
        self._await_boot()

    def start(self, *argv, env=None, user="root", own_session=False, **options):
        """Commands of one user share a login session, unless `own_session` is given."""
        settings = [f"{name}={value}" for name, value in (env or {}).items()]
        command = shlex.join(["exec", "env", *settings, *map(str, argv)])
        control = "none" if own_session else self._login(user)
        return Started(self, [*self._ssh(user), "-S", control, command], **options)

    def forward(self, address, port):
        """Lets the guest reach a port of this machine's loopback at that ADDRESS:PORT."""
        self.shell("echo GatewayPorts clientspecified > /etc/ssh/sshd_config.d/forward.conf")
        self.run("systemctl", "restart", "ssh")  # a reload would return before it listens again
        options = ["-oExitOnForwardFailure=yes", "-R", f"{address}:127.0.0.1:{port}"]
        command = [*self._ssh("root"), *options, "echo in; exec cat"]
        self._logins[address] = Started(self, command, stdin=subprocess.PIPE)
        self._logins[address].read_line()

    def shell(self, script, **options):
        return self.run("bash", "-ec", script, **options).stdout.strip()

    def scope(self, name, *properties):
        """What to put before a command to run it in a scope of its own."""
        options = [f"--property={each}" for each in ("OOMPolicy=continue", *properties)]
        return ["systemd-run", "--scope", "--quiet", "--collect", f"--unit={name}", *options]

    def install(self):
        # Each login would start it, and it keeps ranks from being placed.
        self.run("systemctl", "mask", "--now", "systemd-oomd.socket", "systemd-oomd")
        self.run("rankwatch", "install")
        self.run("systemctl", "enable", "--now", "rankwatch")

    def restart_service(self, tier=None):
        """Restarts it in that tier, or in the best one."""
        command = f"/opt/rankwatch/bin/python -I -m rankwatch daemon --tier {tier}"
        lines = rf"[Service]\nExecStart=\nExecStart={command}\n"
        writing = f"mkdir -p {DROP_IN}; printf '{lines}' > {DROP_IN}/tier.conf"
        self.shell(writing if tier else f"rm -rf {DROP_IN}")
        self.shell("systemctl daemon-reload; systemctl reset-failed; systemctl restart rankwatch")

    def limited_slice(self, name, *properties):
        """What to put before a command to run it in a scope below a slice with limits."""
        self.run("systemctl", "set-property", "--runtime", f"{name}.slice", *properties)
        return [*self.scope(f"in-{name}"), f"--slice={name}.slice"]

    def await_true(self, condition):
        """For changes that nothing announces, such as those to cgroups."""
        self.shell(f"timeout 120 bash -c {shlex.quote(f'until {condition}; do sleep 0.1; done')}")

    def cgroup_of(self, pid):
        return self.shell(f"cut -d: -f3- /proc/{pid}/cgroup")

    def journal(self, *matches):
        self.run("journalctl", "--sync")
        lines = self.run("journalctl", "--output=json", *matches).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def new_service_log(self):
        return self.shell("journalctl -q -u rankwatch --cursor-file=/var/tmp/tests.cursor")

    def reboot(self, crash=False):
        reset = "sync; (sleep 1; echo b > /proc/sysrq-trigger) >/dev/null 2>&1 &"
        self.run("sh", "-c", reset if crash else "systemctl reboot", check=False)
        self._log_out()
        self._await_boot()

    def responds(self):
        if self._qemu.poll() is not None:
            return False
        # Ending QEMU ends whatever waits for it.
        deadline = threading.Timer(60, self._qemu.kill)
        deadline.start()
        try:
            return self.run("true", check=False).returncode == 0
        except AssertionError:
            return False
        finally:
            deadline.cancel()

    def stop(self):
        if not self._qemu:
            return
        self._qemu.kill()
        self._qemu.wait()
        self._follower.join()
        self._log_out()
        for control in self._folder.iterdir():
            control.unlink(missing_ok=True)

    def _ssh(self, user):
        return [
            "ssh", "-F", "none", "-i", self._base / "key", "-p", str(self._port),
            "-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null",
            "-o", "BatchMode=yes", "-o", "LogLevel=ERROR", "-o", "KexAlgorithms=curve25519-sha256",
            f"{user}@127.0.0.1",
        ]  # fmt: skip

    def _login(self, user):
        control = self._folder / user
        if user not in self._logins:
            command = [*self._ssh(user), "-M", "-S", control, "echo in; exec cat"]
            self._logins[user] = Started(self, command, stdin=subprocess.PIPE)
            self._logins[user].read_line()
        return control

    def _log_out(self):
        while self._logins:
            user, login = self._logins.popitem()
            login.process.kill()  # ssh can miss a SIGTERM, and would then wait for a dead guest
            login.wait()
            (self._folder / user).unlink(missing_ok=True)

    def _follow_console(self):
        for line in self._qemu.stdout:
            self.console.append(line.decode(errors="replace"))
            if b"guest is ready" in line:
                self._booted.release()
            elif re.search(CRASH, self.console[-1]):
                threading.Timer(LAST_WORDS, self._qemu.kill).start()
        self._booted.release()

    def _await_boot(self):
        booted = self._booted.acquire(timeout=600) and self._qemu.poll() is None
        assert booted, "the guest did not boot:\n" + "".join(self.console[-40:])


@contextlib.contextmanager
def guest_with_checkout(
    folder, files=(), kernel="6.12", cpus=NUMA_NODES, counts_instructions=False
):
    """For the benchmarks, which have no fixtures."""
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder]
    subprocess.run([*build, CHECKOUT], check=True, capture_output=True)
    (sockets := folder / "ssh").mkdir()
    disk = checkout_disk(next(folder.glob("*.whl")), folder, files)
    guest = Guest(base_image(), [disk, torch_disk()], kernel, sockets)
    guest.cpus, guest.counts_instructions = cpus, counts_instructions
    try:
        guest.start_afresh()
        yield guest
    finally:
        guest.stop()
