"""In a network namespace of its own: runs a command that holds a connection over a dead cable."""

import socket
import subprocess
import sys

from pyroute2 import IPRoute

with IPRoute() as routes:
    routes.link("add", ifname="cable0", kind="veth", peer="cable1")
    ends = [routes.link_lookup(ifname=f"cable{end}")[0] for end in (0, 1)]
    routes.link("set", index=1, state="up")
    for number, index in enumerate(ends, 1):
        routes.addr("add", index=index, address=f"10.77.0.{number}", prefixlen=24)
server = socket.create_server(("10.77.0.2", 0))
client = socket.create_connection(server.getsockname(), source_address=("10.77.0.1", 0))
rank = {"RANK": "0", "WORLD_SIZE": "2"}
subprocess.run(["env", *map("=".join, rank.items()), *sys.argv[1:]], pass_fds=[client.fileno()])
