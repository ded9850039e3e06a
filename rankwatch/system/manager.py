"""What the daemon needs as a service: systemd's ear, the journal, and pages that stay in RAM."""

import contextlib
import ctypes
import os
import resource
import socket

JOURNAL_SOCKET = "/run/systemd/journal/socket"
_MCL_CURRENT, _MCL_FUTURE, _MCL_ONFAULT = 1, 2, 4


def is_supervised() -> bool:
    return "NOTIFY_SOCKET" in os.environ


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        _send(state.encode(), "\0" + address[1:] if address.startswith("@") else address)


def watchdog_interval() -> float | None:
    """Seconds between heartbeats, if systemd expects any."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    return int(microseconds) / 4e6 if microseconds.isdigit() else None


def write_to_journal(fields: dict[str, object]) -> None:
    """Each value is sent with its length, so no text in it can start another field."""
    entry = b""
    for name, value in fields.items():
        if value is not None:
            data = str(value).encode()
            entry += b"%s\n%s%s\n" % (name.encode(), len(data).to_bytes(8, "little"), data)
    _send(entry, JOURNAL_SOCKET)


def lock_memory() -> str | None:
    """Locks pages once they are touched, which spares the unused parts of libraries.

    Returns why it failed.
    """
    # With a finite limit, locking would make later allocations fail.
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
        return "RLIMIT_MEMLOCK is not unlimited"
    libc = ctypes.CDLL(None, use_errno=True)
    failed = libc.mlockall(_MCL_CURRENT | _MCL_FUTURE | _MCL_ONFAULT)
    return os.strerror(ctypes.get_errno()) if failed else None


def _send(message: bytes, address: str) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.sendto(message, socket.MSG_DONTWAIT, address)
