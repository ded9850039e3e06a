"""Stands in for a release's daemon, by sending the replies that it sent."""

import contextlib
import socket
import threading
import uuid

import msgpack


def send(stream, message):
    body = msgpack.packb(message)
    stream.write(len(body).to_bytes(4, "big") + body)
    stream.flush()


def receive(stream):
    return msgpack.unpackb(stream.read(int.from_bytes(stream.read(4), "big")))


@contextlib.contextmanager
def recorded_daemon(*replies):
    """Yields its address, and a list that gets the requests. Each reply takes a connection."""
    address, requests = f"\0rankwatch-tests/{uuid.uuid4()}", []

    def serve():
        for reply in replies:
            with listener.accept()[0] as channel, channel.makefile("rwb") as stream:
                requests.append(receive(stream))
                send(stream, reply)

    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield address, requests
