"""A two-rank stand-in for a training job, with its own launcher. It needs no PyTorch."""

import os
import socket
import subprocess
import sys
import time

STEPS = 100


def launch() -> int:
    ranks = []
    for rank, link in enumerate(socket.socketpair()):
        variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
        command = [sys.executable, *sys.argv, "--as-rank"]
        ranks.append(subprocess.Popen(command, env=os.environ | variables, stdin=link.fileno()))
        link.close()
    statuses = [process.wait() for process in ranks]
    for rank, status in enumerate(statuses):
        if status:
            print(f"launcher: rank {rank} failed (exitcode: {status})", file=sys.stderr)
    return int(any(statuses))


def train(rank: int) -> int:
    peer = socket.socket(fileno=0)
    weights = b"w" * (64 << 20)
    for step in range(1, STEPS + 1):
        time.sleep(0.3)
        try:
            peer.sendall(weights[:1])
            if not peer.recv(1):
                raise ConnectionResetError
        except ConnectionError:
            print(f"rank {rank}: connection closed by peer", file=sys.stderr)
            return 1
        if rank == 1:
            print(f"rank {rank} (pid {os.getpid()}): step {step}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(train(int(os.environ["RANK"])) if "--as-rank" in sys.argv else launch())
