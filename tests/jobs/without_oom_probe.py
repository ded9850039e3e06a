"""Runs a command under a daemon that meets a kernel with no probe point for oom_kill_process."""

import os
import subprocess
import sys

DAEMON = """
import sys
from rankwatch.cli import main
from rankwatch.sources.bpf.libbpf import BpfObject
attach = BpfObject.attach
BpfObject.attach = lambda self, name: name == "on_oom_kill_process" or attach(self, name)
main(sys.argv[1:])
"""

command = sys.argv[sys.argv.index("--") + 1 :]
drop = (
    ["setpriv", "--bounding-set=-syslog,-sys_admin"] if "--without-kernel-log" in sys.argv else []
)
daemon = subprocess.Popen(
    [
        *drop,
        sys.executable,
        "-c",
        DAEMON,
        "daemon",
        "--under",
        str(os.getpid()),
        "--tier",
        "libbpf",
    ],
    stderr=subprocess.PIPE,
)
assert b"listening" in (line := daemon.stderr.readline()), line
subprocess.run(command)
daemon.terminate()
daemon.wait()
