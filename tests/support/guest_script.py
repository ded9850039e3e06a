"""Runs a Python script in a fresh guest whose service is stopped: CPUS SCRIPT ARGUMENTS..."""

import sys
import tempfile
from pathlib import Path

from support.guest import guest_with_checkout

if __name__ == "__main__":
    cpus, script, *arguments = sys.argv[1:]
    with (
        tempfile.TemporaryDirectory(prefix="rankwatch-") as scratch,
        guest_with_checkout(Path(scratch), [script], cpus=int(cpus)) as guest,
    ):
        guest.run("systemctl", "stop", "rankwatch")
        print(guest.run("python", f"/opt/rankwatch/{Path(script).name}", *arguments).stdout.strip())
