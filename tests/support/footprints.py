"""Prints the start-up and RSS of the service and of bcc's tools, which watch a whole node."""

import statistics
import tempfile
from pathlib import Path

from support.debian import program_from
from support.guest import guest_with_checkout

TOOLS = ("sigsnoop", "oomkill", "exitsnoop")
RUNS = 3
# Each prints its first line once its probes are attached.
TOOL = """
start=$(date +%s.%N)
exec 3< <(echo $BASHPID > /run/tool; exec stdbuf -oL /opt/rankwatch/{})
read -r -u3 _
echo $start $(date +%s.%N) $(ps -o rss= $(< /run/tool))
kill $(< /run/tool)
"""
SERVICE = """
systemctl stop rankwatch
start=$(date +%s.%N)
systemctl start rankwatch
echo $start $(date +%s.%N) $(ps -o rss= $(systemctl show --value -p MainPID rankwatch))
"""


def show(guest, name, script):
    runs = [[float(each) for each in guest.shell(script).split()] for _ in range(RUNS)]
    seconds = statistics.median(end - start for start, end, _ in runs)
    print("FOOTPRINT", name, seconds, statistics.median(kib for *_, kib in runs) * 1024 / 1e6)


if __name__ == "__main__":
    programs = [program_from("libbpf-tools", each) for each in TOOLS]
    with (
        tempfile.TemporaryDirectory(prefix="rankwatch-") as scratch,
        guest_with_checkout(Path(scratch), programs) as machine,
    ):
        show(machine, "rankwatch", SERVICE)
        machine.run("systemctl", "stop", "rankwatch")
        for tool in TOOLS:
            show(machine, tool, TOOL.format(tool))
