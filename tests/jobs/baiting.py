"""A job that leaves traps where rankwatch looks for its files: baiting.py FOLDER BAIT.

FOLDER has site-packages/victim/lib.so, whose function `crash` faults. BAIT is closed to the job.
"""

import ctypes
import os
import shutil
import signal
import sys

from progress import report

folder, bait = sys.argv[1:]
packages = f"{folder}/site-packages"
library = f"{packages}/victim/lib.so"
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


def record_of(name):
    os.mkdir(f"{packages}/{name}-1.0.dist-info")
    return f"{packages}/{name}-1.0.dist-info/RECORD"


# Those whose name begins the library's path are tried first.
os.symlink(bait, record_of("victim"))
os.symlink("/dev/zero", record_of("victi"))
os.mkfifo(record_of("vict"))
with open(record_of("vic"), "wb") as huge:
    huge.truncate(1 << 40)
with open(record_of("honest"), "w") as record:
    record.write("victim/lib.so,,\n")

# The kernel shows a deleted file under a name that the job can then take.
for name in ("libpython3.11.so.1.0", "libnccl.so.2", "libtorch_cpu.so"):
    ctypes.CDLL(shutil.copy(library, f"{folder}/{name}"))
    os.unlink(f"{folder}/{name}")
    for taken in (name, f"{name} (deleted)"):
        os.symlink(bait, f"{folder}/{taken}")

crash = ctypes.CDLL(library).crash
report("ready")
signal.sigwait([signal.SIGUSR1])
crash()
