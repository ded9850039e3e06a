"""The links that ranks talk over. A helper reads them, since it must enter the ranks' namespace."""

import ctypes
import json
import os
import subprocess
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path

from rankwatch.model.heartbeats import Network
from rankwatch.model.record import Malformed
from rankwatch.model.stalls import Link
from rankwatch.sources.connections import connections_of, open_files
from rankwatch.sources.helper import helper_command

DEADLINE = 10.0
# Below this are web, storage and tracking servers. Ranks listen on ports that the kernel picks.
_FIRST_PORT_OF_RANKS = 10000
_NETWORK_NAMESPACE = 0x40000000
_ERROR_COUNTERS = ("symbol_error", "port_rcv_errors", "link_error_recovery")
_MAX_PEERS = 16


def read_network(pids: list[int]) -> Network | None:
    """Can block."""
    try:
        helper = subprocess.run(
            helper_command(__name__, pids),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=DEADLINE,
            env={},
        )
        return Network.from_dict(json.loads(helper.stdout))
    except (OSError, subprocess.TimeoutExpired, ValueError, Malformed):
        return None


def main(pids: list[int]) -> None:
    network = Network(list(infiniband_ports(set().union(*map(open_files, pids)))))
    for pid in pids:
        outward = [
            each
            for each in connections_of(pid)
            if each.address != each.own_address
            and not ip_address(each.address).is_loopback
            and each.port >= _FIRST_PORT_OF_RANKS
        ]
        network.unanswered += [each.address for each in outward if each.unanswered]
        if outward and _enter_namespace_of(pid):
            known = {each.name for each in network.links}
            links = _links_with({each.own_address for each in outward})
            network.links += [each for each in links if each.name not in known or not each.up]
    network.unanswered = sorted(set(network.unanswered))[:_MAX_PEERS]
    print(json.dumps(network.to_dict()))


def infiniband_ports(files: set[str], classes: Path = Path("/sys/class")) -> Iterator[Link]:
    """Only of the devices among these open files: most nodes have a port that is never used."""
    verbs = sorted(each for each in files if each.startswith("/dev/infiniband/uverbs"))
    for name in verbs:
        device = _read(classes / "infiniband_verbs" / os.path.basename(name) / "ibdev")
        ports = sorted((classes / "infiniband" / device / "ports").glob("*")) if device else []
        links = [_port(f"{device}/{each.name}", each) for each in ports]
        yield from [each for each in links if each.up] or links


def _port(name: str, folder: Path) -> Link:
    def total(*counters: str) -> int | None:
        values = [_read(folder / "counters" / each) for each in counters]
        known = [int(each) for each in values if each.isdigit()]
        return sum(known) if known else None

    state = _read(folder / "state").rpartition(" ")[2].lower()
    errors, dropped = total(*_ERROR_COUNTERS), total("port_xmit_discards")
    return Link(name, "infiniband", state == "active", state, errors, dropped, total("link_downed"))


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _enter_namespace_of(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/ns/net") as namespace:
            if os.fstat(namespace.fileno()).st_ino == os.stat("/proc/self/ns/net").st_ino:
                return True
            return not ctypes.CDLL(None).setns(namespace.fileno(), _NETWORK_NAMESPACE)
    except OSError:
        return False


def _links_with(addresses: set[str]) -> list[Link]:
    from pyroute2 import IPRoute

    with IPRoute() as routes:
        used = {
            each["index"]
            for each in routes.get_addr()
            if (each.get_attr("IFA_LOCAL") or each.get_attr("IFA_ADDRESS")) in addresses
        }
        found = [each for each in routes.get_links() if each["index"] in used]
    links = []
    for each in found:
        state, counters = each.get_attr("IFLA_OPERSTATE").lower(), each.get_attr("IFLA_STATS64")
        links.append(
            Link(
                name=each.get_attr("IFLA_IFNAME"),
                kind="network",
                up=state in ("up", "unknown"),  # a tunnel has no state
                state="down" if state == "lowerlayerdown" else state,
                errors=counters["rx_errors"] + counters["tx_errors"],
                dropped=counters["rx_dropped"] + counters["tx_dropped"],
                times_down=each.get_attr("IFLA_CARRIER_DOWN_COUNT"),
            )
        )
    return links
