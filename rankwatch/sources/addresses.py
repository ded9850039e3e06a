"""This node's addresses, by which other nodes' ranks may know it."""

import ipaddress
import socket

_MOST = 32


def own_addresses() -> list[str]:
    import psutil  # late, since few commands need it

    try:
        links = psutil.net_if_addrs().values()
    except OSError:
        return []
    families = (socket.AF_INET, socket.AF_INET6)
    found = (
        ipaddress.ip_address(each.address)
        for link in links
        for each in link
        if each.family in families
    )
    return [str(each) for each in found if not (each.is_loopback or each.is_link_local)][:_MOST]
