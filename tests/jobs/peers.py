"""A collective between ranks, over gloo or, where importing torch takes too long, plain TCP."""

import os
import socket


class GlooGroup:
    def __init__(self, **settings):
        import torch.distributed

        self._torch = torch
        torch.distributed.init_process_group("gloo", **settings)

    def step(self):
        self._torch.distributed.all_reduce(self._torch.ones(1))

    def close(self):
        self._torch.distributed.destroy_process_group()


class SocketGroup:
    def __init__(self):
        self._links = []
        if "LISTENER" not in os.environ:
            return
        listener = socket.socket(fileno=int(os.environ["LISTENER"]))
        if os.environ["RANK"] == "0":
            self._links = [listener.accept()[0] for _ in range(int(os.environ["WORLD_SIZE"]) - 1)]
        else:
            self._links = [socket.create_connection(listener.getsockname())]
        listener.close()

    def step(self):
        for link in self._links:
            link.sendall(b".")
        for link in self._links:
            if not link.recv(1):
                raise ConnectionError("connection closed by peer")

    def close(self):
        for link in self._links:
            link.close()


def join():
    return (
        GlooGroup() if {"TORCHELASTIC_RUN_ID", "LOCAL_SIZE"} & os.environ.keys() else SocketGroup()
    )
