"""A rank that steps until it gets SIGUSR1, and then does the action named on its command line."""

import argparse
import atexit
import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import failures
import peers
from progress import report

MIB = 1 << 20


def finish_early():
    sys.exit(0)


def ask_git():
    """As a script that sets variables for itself, and whose helpers inherit them."""
    os.environ.update(
        RANK=os.environ.get("RANK", "0"), WORLD_SIZE=os.environ.get("WORLD_SIZE", "1")
    )
    os.environ["MASTER_PORT"] = "1"
    subprocess.run(["git", "no-such-command"], capture_output=True)
    subprocess.run("uname", shell=True, capture_output=True)
    subprocess.run([sys.executable, "-c", "exit(1)"])
    report("asked")


def leave_slowly():
    """As a rank that has raised: its sockets close long before it exits."""
    group.close()
    threading.Event().wait()


def leave_then_exit():
    group.close()
    signal.sigwait([signal.SIGUSR2])
    sys.exit(3)


def raise_and_linger():
    """Its sockets close as it shuts down, and it exits long after its peers."""
    atexit.register(leave_slowly)
    failures.raise_error()


def leave_until_stopped():
    """As the interpreter's last moments, drawn out: it has given up its signal handlers."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    leave_slowly()


def clean_up_and_raise():
    """Its peer fails before it has printed anything."""
    try:
        failures.raise_error()
    finally:
        group.close()
        signal.sigwait([signal.SIGUSR2])


def allocate():
    while True:
        held.append(b"x" * (4 * MIB))


def allocate_slowly():
    while True:
        held.append(b"x" * MIB)
        time.sleep(0.1)


def thrash():
    """Keeps the kernel reclaiming, which anonymous memory without swap does not."""
    with tempfile.TemporaryFile(dir="/var/tmp", buffering=0) as file:
        while True:
            held.append(b"x" * MIB)
            file.write(held[-1])
            os.fdatasync(file.fileno())


def try_limits():
    """Reports how many processes it can start, and whether it may open a device."""
    children = []
    with contextlib.suppress(BlockingIOError):
        while len(children) < 40:
            children.append(subprocess.Popen(["sleep", "600"]))
    for child in children:
        child.kill()
        child.wait()
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
        device = True
    except PermissionError:
        device = False
    report("limits", processes=len(children), device=device, cpus=len(os.sched_getaffinity(0)))


def kill_helpers():
    for number in (signal.SIGKILL, signal.SIGTERM):
        helper = subprocess.Popen(["sleep", "600"])
        helper.send_signal(number)
        helper.wait()
    subprocess.run(["false"])


def start_worker():
    if (pid := os.fork()) == 0:
        # Closing gloo in a fork would break it for the parent.
        if isinstance(group, peers.SocketGroup):
            group.close()
        threading.Event().wait()
    return pid


parser = argparse.ArgumentParser()
parser.add_argument("action", nargs="?")
parser.add_argument("--steps", type=int, help="act unasked at the first step, and exit after these")
parser.add_argument("--hold", type=int, default=0, help="MiB")
parser.add_argument("--faulthandler", action="store_true")
parser.add_argument("--exit-at-once", action="store_true", help="when a peer is lost")
parser.add_argument("--wait-to-be-stopped", action="store_true", help="when a peer is lost")
parser.add_argument("--survive", default="", help="a signal to handle and carry on after")
parser.add_argument("--shut-down-on", default="", help="a signal to handle by exiting")
parser.add_argument("--with-status", type=int, default=1)
parser.add_argument("--linger", action="store_true", help="rank 1 does not finish its exit")
parser.add_argument("--worker", choices=["needed", "optional"])
options, _ = parser.parse_known_args()

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
if options.faulthandler:
    faulthandler.enable()
if options.survive:
    signal.signal(signal.Signals[options.survive], lambda *_: report("survived"))
if options.shut_down_on:
    signal.signal(signal.Signals[options.shut_down_on], lambda *_: sys.exit(options.with_status))
if options.linger and os.environ["RANK"] == "1":
    atexit.register(leave_until_stopped)
held = [b"x" * (options.hold * MIB)]
group = peers.join()
worker = options.worker and start_worker()
group.step()
report("ready", worker=worker)

step = 0
while step != options.steps:
    asked = signal.SIGUSR1 in signal.sigpending() and signal.sigwait([signal.SIGUSR1])
    if options.action and (asked or (options.steps and step == 0)):
        (globals().get(options.action) or getattr(failures, options.action))()
    with contextlib.suppress(ChildProcessError):
        if options.worker == "needed" and os.waitpid(worker, os.WNOHANG)[0]:
            raise RuntimeError("a worker died")
    try:
        group.step()
    except (OSError, RuntimeError):
        if options.wait_to_be_stopped:
            threading.Event().wait()
        if options.exit_at_once:
            os._exit(1)
        raise
    time.sleep(0.01)
    step += 1
group.close()
