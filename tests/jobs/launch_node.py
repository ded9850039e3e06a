"""Like one node's torchrun: launch_node.py NODE NODES RANKS_OF_EACH FIRST_NODE:PORT COMMAND..."""

import os
import socket
import subprocess
import sys

from progress import report

IP_FREEBIND = 15
node, nodes, each = map(int, sys.argv[1:4])
host, port = sys.argv[4].split(":")
# Ranks connect to the address of this socket, which only listens on the first node.
listener = socket.socket()
listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
listener.setsockopt(socket.SOL_IP, IP_FREEBIND, 1)
listener.bind(("0.0.0.0" if host == "localhost" else host, int(port)))
if node == 0:
    listener.listen()


def start(local_rank):
    variables = {
        "RANK": node * each + local_rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": nodes * each,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "LISTENER": listener.fileno(),
    }
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(sys.argv[5:], env=environment, pass_fds=[listener.fileno()])


ranks = [start(local_rank) for local_rank in range(each)]
listener.close()
report("launched", rank=-1)
while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
for rank in ranks:
    rank.terminate()
statuses = [rank.wait() for rank in ranks]
sys.exit(any(statuses))
