"""A helper beside a composed job: a reward server, or a dashboard that nobody needs."""

import ctypes
import os
import socket
import time

from faults import await_note, die, note, plan


def serve():
    connection, _ = listener.accept()
    step = int(connection.recv(4096).split()[1][1:])
    is_due = plan.ending == "server" and step == plan.steps
    if is_due and not plan.variant:
        die(plan.death)  # the request is cut off
    connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n1")
    connection.close()
    if is_due:
        time.sleep(0.03)
        die(plan.death)  # the next one is refused


listener = socket.create_server(("127.0.0.1", 0))
listener.settimeout(120)
note("helper", os.getpid())
note("port", listener.getsockname()[1])
print("listening", flush=True)
if plan.helper.startswith("early"):
    await_note("started")
    if plan.helper == "early_segfault":
        ctypes.string_at(16)
    raise ImportError("cannot import name 'notf' from 'tensorboard.compat'")
while True:
    serve()
