"""Runs a Python script in a fresh guest whose service is stopped."""

import argparse
import tempfile
from pathlib import Path

from support.guest import NUMA_NODES, guest_with_checkout

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--cpus", type=int, default=NUMA_NODES)
    parser.add_argument("--counts-instructions", action="store_true")
    parser.add_argument("script", type=Path)
    given, arguments = parser.parse_known_args()
    options = {"cpus": given.cpus, "counts_instructions": given.counts_instructions}
    with (
        tempfile.TemporaryDirectory(prefix="rankwatch-") as scratch,
        guest_with_checkout(Path(scratch), [str(given.script)], **options) as guest,
    ):
        guest.run("systemctl", "stop", "rankwatch")
        print(guest.run("python", f"/opt/rankwatch/{given.script.name}", *arguments).stdout.strip())
