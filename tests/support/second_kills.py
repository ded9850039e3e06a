"""Counts second OOM kills in the guest, with rankwatch in each tier and without it.

python -m support.second_kills [--kills N] [--kernel NAME] [--alone] [WATCHER...]
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from support.guest import guest_with_checkout
from support.reports import subject
from support.waiting import wait_until

WATCHERS = ["libbpf", "netlink", "procfs", "run"]
# `run` has its own processes inside the limit.
LIMITS = {"run": "MemoryMax=96M"}
LIMIT = "MemoryMax=40M"
PRIVATE = {"RANKWATCH_SOCKET": "/none", "RANKWATCH_STATE_DIR": "/tmp/second-kills"}
ASK = (
    "import rankwatch, sys\n"
    "def cause(pid):\n"
    "    try: report = rankwatch.Client().why(int(pid))\n"
    "    except rankwatch.RankwatchError: return None\n"
    "    return report.finding(report.subject).cause\n"
    "print(sum(cause(pid) == 'oom_cgroup' for pid in sys.argv[1:]))"
)


def count_kills(guest, watcher, kills, *options):
    """Returns the second kills, and how many of the first ones the watcher has explained.

    `watcher` is `run`, a tier of the service, `reader` or `none`. The service must be in that
    tier, or else stopped.
    """
    job = [*guest.job("repeated_oom"), kills, watcher, *options]
    alone = {"user": "alice", "env": PRIVATE} if watcher == "run" else {}
    if alone:
        settings = [f"{name}={value}" for name, value in PRIVATE.items()]
        unprivileged = ["setpriv", "--reuid=alice", "--regid=alice", "--clear-groups"]
        # The tier that it would get anyway, without the slow attempts at the others.
        job = [*unprivileged, "env", *settings, "rankwatch", "run", "--tier=procfs", "--", *job]
    limited = guest.limited_slice("kills", LIMITS.get(watcher, LIMIT))
    # Code that is first read under the limit is read again and again as that nears, which is slow.
    guest.run(*job[: job.index(kills)], 0)
    started = guest.start(*limited, *job, stdin=subprocess.PIPE)
    if watcher in WATCHERS:
        # The others can die between two polls.
        wait_until(lambda: _lists_a_launcher(guest, **alone), "the first rank to be seen")
    output = started.process.communicate()[0]
    assert started.wait() == 0 and "cannot watch this job," not in started.stderr, started.stderr
    counted = json.loads(output.splitlines()[-1])
    if watcher not in WATCHERS:
        return counted["second_kills"], 0
    if not alone:
        return counted["second_kills"], int(
            guest.run("python", "-c", ASK, *counted["victims"]).stdout
        )
    # The client library needs a daemon.
    asked = [
        guest.run("rankwatch", "why", pid, "--json", check=False, **alone)
        for pid in counted["victims"]
    ]
    causes = [subject(json.loads(each.stdout))["cause"] for each in asked if each.returncode == 0]
    guest.run("rm", "-r", PRIVATE["RANKWATCH_STATE_DIR"])
    return counted["second_kills"], causes.count("oom_cgroup")


def _lists_a_launcher(guest, **options):
    listed = guest.run("rankwatch", "ps", "--json", check=False, **options).stdout
    return any(row["role"] == "launcher" for row in json.loads(listed or "[]"))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=50, help="for each watcher")
    parser.add_argument("--kernel", default="6.12")
    parser.add_argument("--alone", action="store_true", help="the neighbour does not allocate")
    parser.add_argument("watchers", nargs="*")
    options = parser.parse_args()
    in_turns = [each for watcher in WATCHERS for each in ("none", watcher)]
    with (
        tempfile.TemporaryDirectory() as folder,
        guest_with_checkout(Path(folder), kernel=options.kernel) as guest,
    ):
        for watcher in options.watchers or [*in_turns, "reader"]:
            if watcher in ("none", "reader", "run"):
                guest.run("systemctl", "stop", "rankwatch")
            else:
                guest.restart_service(watcher)
            kills = options.kills // 5 if watcher == "reader" else options.kills
            counts = count_kills(guest, watcher, kills, *["alone"] * options.alone)
            print("KILLS", watcher, kills, *counts, flush=True)


if __name__ == "__main__":
    main()
