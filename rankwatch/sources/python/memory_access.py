"""Opens a process's memory for reading, through its ancestor `run` where that is the only way.

With kernel.yama.ptrace_scope = 1 the kernel asks who opens /proc/PID/mem, not who reads it.
"""

import contextlib
import os
import socket
import struct
from typing import BinaryIO

from rankwatch.model.process import ProcessKey
from rankwatch.sources import proc
from rankwatch.sources.memory.guard import GUARD

_KEY = struct.Struct("QQ")
_DEADLINE = 2.0
_ancestor: socket.socket | None = None


def open_memory(key: ProcessKey) -> BinaryIO | None:
    """Returns the process's memory, or None if it is denied or gone. Can block."""
    descriptor = _open(key)
    if descriptor is None and _ancestor and GUARD.allows(key.pid):
        descriptor = _ask(_ancestor, key)
    return None if descriptor is None else open(descriptor, "rb", buffering=0)


def may_open_memory(key: ProcessKey) -> bool:
    if memory := open_memory(key):
        memory.close()
    return bool(memory)


def open_through(channel: socket.socket) -> None:
    """From now on, asks the `open_for_engine` at the channel's other end for what is denied."""
    global _ancestor
    channel.settimeout(_DEADLINE)
    _ancestor = channel


def open_for_engine(channel: socket.socket, command: ProcessKey) -> None:
    """Opens the memory of the command and its descendants on request, until the channel closes."""
    with channel, contextlib.suppress(OSError):
        while True:
            request, replies, _, _ = socket.recv_fds(channel, _KEY.size, 1)
            if not request:
                return
            for reply in replies:
                with contextlib.suppress(OSError, struct.error), socket.socket(fileno=reply) as to:
                    _answer(to, ProcessKey(*_KEY.unpack(request)), command)


def _answer(reply: socket.socket, key: ProcessKey, command: ProcessKey) -> None:
    if proc.descends_from(proc.stat(key.pid), command) and (memory := _open(key)) is not None:
        try:
            socket.send_fds(reply, [b"."], [memory])
        finally:
            os.close(memory)


def _open(key: ProcessKey) -> int | None:
    try:
        with proc.open_file(f"/proc/{key.pid}/mem") as memory:
            descriptor = os.dup(memory.fileno())
    except OSError:
        return None
    if proc.is_alive(key):  # or the pid is another's by now
        return descriptor
    os.close(descriptor)
    return None


def _ask(channel: socket.socket, key: ProcessKey) -> int | None:
    """Each request brings a socket for its reply, so that a late one is nobody else's."""
    with contextlib.suppress(OSError):
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(channel, [_KEY.pack(*key)], [theirs.fileno()])
            ours.settimeout(_DEADLINE)
            return next(iter(socket.recv_fds(ours, 1, 1)[1]), None)
    return None
