"""Notes the messages that this process exchanges on sockets.

As a program, `tap.py FILE ARGUMENTS...` is the rankwatch command, and writes them to FILE.
"""

import atexit
import json
import socket
import sys

import msgpack

_chunks = []


def install():
    sendall, recv = socket.socket.sendall, socket.socket.recv

    def sending(channel, data, *flags):
        _chunks.append((channel, "request", data))
        return sendall(channel, data, *flags)

    def receiving(channel, *arguments):
        data = recv(channel, *arguments)
        if any(channel is known for known, _, _ in _chunks):
            _chunks.append((channel, "reply", data))
        return data

    socket.socket.sendall, socket.socket.recv = sending, receiving


def take():
    """Returns the requests since the last call, each with its reply if it has one."""
    exchanges = []
    for _, direction, data in _chunks:
        if direction == "request":
            exchanges.append({"request": data})
        else:
            exchanges[-1]["reply"] = exchanges[-1].get("reply", b"") + data
    _chunks.clear()
    return [{key: _unframed(frame) for key, frame in pair.items()} for pair in exchanges]


def _unframed(frame):
    message = msgpack.unpackb(frame[4:])
    # So the message alone gives back the very bytes, and can be kept as JSON.
    body = msgpack.packb(json.loads(json.dumps(message)))
    assert frame == len(body).to_bytes(4, "big") + body
    return message


if __name__ == "__main__":
    from rankwatch.cli import main

    def save():
        with open(sys.argv[1], "w") as file:
            json.dump(take(), file)

    install()
    atexit.register(save)
    sys.exit(main(sys.argv[2:]))
