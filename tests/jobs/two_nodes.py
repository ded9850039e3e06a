"""In a network namespace of its own: runs a torchrun command as two nodes, joined by a cable.

SIGUSR1 pulls the cable; SIGUSR2 makes the second node drop whatever the first sends it.
"""

import os
import signal
import subprocess
import sys

from progress import report
from pyroute2 import IPRoute

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def set_up(node):
    with IPRoute() as routes:
        (index,) = routes.link_lookup(ifname=f"cable{node}")
        routes.addr("add", index=index, address=ADDRESSES[node], prefixlen=24)
        for each in (1, index):
            routes.link("set", index=each, state="up")
    options = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": f"cable{node}"}
    return index, subprocess.Popen(["torchrun", *options, *command], env=environment)


command = sys.argv[1:]
if "SECOND_NODE" in os.environ:
    sys.stdin.readline()
    set_up(1)[1].wait()
    sys.exit()

announced = ["sh", "-c", 'echo >&2; exec "$@" 2>/dev/null', "sh"]
second = subprocess.Popen(
    ["unshare", "-n", *announced, sys.executable, *sys.argv],
    stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | {"SECOND_NODE": "1"},
)  # fmt: skip
second.stderr.readline()
with IPRoute() as routes:
    routes.link(
        "add", ifname="cable0", kind="veth", peer={"ifname": "cable1", "net_ns_pid": second.pid}
    )
second.stdin.close()
cable, _ = set_up(0)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
report("launched", rank=-1)
number = signal.sigwait([signal.SIGUSR1, signal.SIGUSR2])
with IPRoute() as routes:
    if number == signal.SIGUSR1:
        routes.link("set", index=cable, state="down")
    else:
        routes.neigh("replace", dst=ADDRESSES[1], lladdr="02:00:00:00:00:99", ifindex=cable)
signal.pause()
