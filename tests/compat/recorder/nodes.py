"""Made-up nodes: each has a host name, a socket and a store of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from pyroute2 import IPRoute

import rankwatch

JOBS = Path("/srv/release/tests/jobs")
SETTINGS = "stall_seconds = 2\nsample_seconds = 0.5\nmetrics_file = '/srv/metrics.prom'\n"
_PROGRAMS = {
    "python": None,
    "rankwatch": "#!/srv/bin/python\nimport sys, rankwatch.cli\nsys.exit(rankwatch.cli.main())\n",
    # on NODE COMMAND...
    "on": """#!/bin/sh
export RANKWATCH_SOCKET=/srv/$1/socket RANKWATCH_STATE_DIR=/srv/$1/state
export RANKWATCH_CONFIG=/srv/config.toml
cd /srv/$1 && exec unshare --uts sh -c 'hostname $0 && exec "$@"' "$@"
""",
    # It stands in for ssh, and keeps what passes in each direction.
    "ssh": """#!/bin/sh
while [ "$1" != -- ]; do shift; done
log=/srv/ssh/$(date +%s%N).$2
tee $log.sent | on $2 sh -c "$3" | { while read -r line; do
    printf '%s\\n' "$line" >> $log.received; printf '%s\\n' "$line"
done; }
""",
}


def prepare():
    with IPRoute() as routes:
        routes.link("set", index=1, state="up")
    Path("/srv/config.toml").write_text(SETTINGS)
    Path("/srv/bin").mkdir()
    Path("/srv/ssh").mkdir()
    for name, script in _PROGRAMS.items():
        program = Path("/srv/bin", name)
        if script:
            program.write_text(script)
            program.chmod(0o755)
        else:
            program.symlink_to(sys.executable)
    shutil.copy("/bin/sh", "/srv/bin/slurmstepd")
    library = ["gcc", "-shared", "-fPIC", "-o", "/srv/bin/libnvidia-ml.so.1"]
    subprocess.run([*library, JOBS / "fake_nvml.c"], check=True)


def wait_for(find):
    """Returns the first true result."""
    deadline = time.monotonic() + 60
    while not (found := find()):
        assert time.monotonic() < deadline, "waited for a minute in vain"
        time.sleep(0.1)
    return found


class Node:
    def __init__(self, name):
        self.name, self.folder = name, Path("/srv", name)
        self.folder.mkdir()
        self.client = rankwatch.Client(self.folder / "socket", timeout=60)

    def start(self, *command, env=None, **options):
        argv = ["on", self.name, *map(str, command)]
        return subprocess.Popen(
            argv, env=os.environ | (env or {}), stdout=subprocess.PIPE, text=True, **options
        )

    def command(self, *arguments, env=None):
        """Runs rankwatch. Returns the arguments, the exit status and the JSON that it printed."""
        process = self.start("rankwatch", *arguments, env=env, stderr=subprocess.DEVNULL)
        output = process.communicate()[0]
        return {
            "arguments": list(map(str, arguments)),
            "status": process.returncode,
            "output": json.loads(output) if output else None,
        }

    def start_daemon(self, *options, under, env=None):
        arguments = ["rankwatch", "daemon", "--under", under, *options]
        daemon = self.start(*arguments, env=env, stderr=subprocess.STDOUT)
        assert any("listening on" in line for line in daemon.stdout)
        return daemon

    def launch(self, *command, env=None):
        """Returns the launcher's process and the pids of its two ranks, once they are ready."""
        launcher = self.start(*command, env=env, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        return launcher, self.ready(launcher, 2)

    def ready(self, launcher, count):
        pids = {}
        while len(pids) < count:
            said = json.loads(launcher.stdout.readline())
            if said["event"] == "ready":
                pids[said["rank"]] = said["pid"]
        return pids

    def store(self):
        return (self.folder / "state/rankwatch.db").read_bytes()


def program(name, *arguments):
    return ["python", JOBS / f"{name}.py", *arguments]


def stop(daemon):
    daemon.send_signal(signal.SIGTERM)
    daemon.communicate()
