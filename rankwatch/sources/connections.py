"""A process's TCP connections, from /proc. Can block."""

import os
import struct
from ipaddress import IPv6Address, ip_address
from itertools import islice
from typing import NamedTuple

_ESTABLISHED = "01"
_RETRANSMITTING, _PROBING = "01", "04"
_REPEATEDLY = 2
_MAX_ROWS = 1 << 18


class Connection(NamedTuple):
    inode: int
    own_address: str
    address: str
    port: int
    unanswered: bool  # what it sends is not even acknowledged

    @property
    def peer(self) -> str:
        return (
            f"[{self.address}]:{self.port}"
            if ":" in self.address
            else f"{self.address}:{self.port}"
        )


def open_files(pid: int) -> set[str]:
    targets = set()
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return set()
    for descriptor in descriptors:
        try:
            targets.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
        except OSError:
            continue
    return targets


def connections_of(pid: int) -> list[Connection]:
    own, found = open_files(pid), []
    for table in ("tcp", "tcp6"):
        try:
            with open(f"/proc/{pid}/net/{table}") as rows:
                fields = (row.split() for row in islice(rows, 1, _MAX_ROWS))
                found += [
                    _connection(row)
                    for row in fields
                    if row[3] == _ESTABLISHED and f"socket:[{row[9]}]" in own
                ]
        except OSError:
            continue
    return found


def _connection(fields: list[str]) -> Connection:
    (own, _), (other, port) = (address.split(":") for address in fields[1:3])
    # A peer that only does not read answers the probes of its closed window.
    repeats = {_RETRANSMITTING: int(fields[6], 16), _PROBING: int(fields[8])}.get(fields[5][:2], 0)
    return Connection(
        int(fields[9]), _address(own), _address(other), int(port, 16), repeats >= _REPEATEDLY
    )


def _address(digits: str) -> str:
    words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
    address = ip_address(struct.pack(f"={len(words)}I", *words))
    return str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
