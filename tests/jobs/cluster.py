"""In network and mount namespaces of its own: a switch, and nodes with a real sshd each.

cluster.py FOLDER SSHD NODE...    the nodes get 10.77.0.1, .2, ...; each has its own host name
cluster.py unplug NODE            in the switch's namespace

Each login runs FOLDER/NODE.login first. Root's home is FOLDER, so that ssh reads its config there.
"""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from progress import report
from pyroute2 import IPRoute

SSHD_CONFIG = """
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
Banner {folder}/banner
PidFile none
StrictModes no
KexAlgorithms curve25519-sha256
ForceCommand . {folder}/$(uname -n).login; eval "$SSH_ORIGINAL_COMMAND"
"""


def bring_up(name, address=None, **settings):
    with IPRoute() as routes:
        (index,) = routes.link_lookup(ifname=name)
        if address:
            routes.addr("add", index=index, address=address, prefixlen=24)
        routes.link("set", index=index, **{"state": "up", **settings})
    return index


def overlay(path, text):
    copy = folder / Path(path).name
    copy.write_text(text)
    subprocess.run(["mount", "--bind", copy, path], check=True)


def prepare():
    (folder / ".ssh").mkdir(parents=True)
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / ".ssh/known_hosts").write_text(f"* {(folder / 'key.pub').read_text()}")
    (folder / ".ssh/config").write_text(f"IdentityFile {folder}/key\n")
    (folder / "sshd_config").write_text(SSHD_CONFIG.format(folder=folder))
    (folder / "banner").write_text("Authorised users only.\n")
    overlay("/etc/passwd", f"root:*:0:0::{folder}:/bin/sh\nsshd:*:999:999::/:/bin/false\n")
    overlay("/etc/shadow", "")
    overlay("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
    hosts = [f"{address} {name}\n" for name, address in addresses.items()]
    overlay("/etc/hosts", "".join(["127.0.0.1 localhost\n", *hosts]))
    # Where Debian's sshd and conda-forge's confine themselves.
    jail = Path("/run/sshd" if sshd.startswith("/usr/") else "/var/empty")
    if not jail.exists():
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", jail.parent], check=True)
        jail.mkdir()


def start_node(name, switch):
    command = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--uts", sys.executable]
    node = subprocess.Popen(
        [*command, __file__, "node", name, addresses[name], sshd, folder],
        stdin=subprocess.PIPE, stdout=subprocess.PIPE,
    )  # fmt: skip
    node.stdout.readline()
    with IPRoute() as routes:
        routes.link(
            "add", ifname=name, kind="veth", peer={"ifname": "eth0", "net_ns_pid": node.pid}
        )
    bring_up(name, master=switch)
    node.stdin.close()
    # sshd logs to this pipe, which holds more than a test makes it say.
    while b"listening" not in (said := node.stdout.readline()):
        assert said, "sshd did not start"
        sys.stderr.buffer.write(said)
    return node


def be_node(name, address, sshd, folder):
    print(flush=True)
    sys.stdin.read()
    socket.sethostname(name)
    bring_up("lo")
    bring_up("eth0", address)
    os.dup2(1, 2)
    os.execv(sshd, [sshd, "-De", "-f", f"{folder}/sshd_config", "-o", f"ListenAddress={address}"])


if sys.argv[1] == "node":
    be_node(*sys.argv[2:])
elif sys.argv[1] == "unplug":
    bring_up(sys.argv[2], state="down")
    with IPRoute() as routes:  # what a router would say after some seconds
        routes.route("add", dst=f"{socket.gethostbyname(sys.argv[2])}/32", type="unreachable")
else:
    folder, sshd, names = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
    addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
    prepare()
    with IPRoute() as routes:
        routes.link("add", ifname="switch", kind="bridge")
    bring_up("lo")
    switch = bring_up("switch", "10.77.0.254")
    nodes = {name: start_node(name, switch) for name in names}
    report("cluster", sshd={name: node.pid for name, node in nodes.items()})
    signal.pause()
