"""A small launcher that behaves like torchrun: launch.py RANKS COMMAND..."""

import os
import signal
import socket
import subprocess
import sys

from progress import report

world_size, *command = sys.argv[1:]
grace = float(os.environ.get("GRACE", 30))
awaited = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
listener = socket.create_server(("127.0.0.1", 0))


def start(rank):
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world_size,
        "MASTER_PORT": listener.getsockname()[1],
        "LISTENER": listener.fileno(),
    }
    return subprocess.Popen(
        command,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        pass_fds=[listener.fileno()],
        start_new_session=True,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, []),
    )


def stop(number):
    running = [rank for rank in ranks if rank.poll() is None]
    for rank in running:
        os.killpg(rank.pid, number)
    for rank in running:
        try:
            rank.wait(grace)
        except subprocess.TimeoutExpired:
            os.killpg(rank.pid, signal.SIGKILL)
            rank.wait()
    sys.exit(1)


ranks = [start(rank) for rank in range(int(world_size))]
report("launched", rank=-1)
while True:
    number = signal.sigwait(awaited)
    statuses = [rank.poll() for rank in ranks]
    if number != signal.SIGCHLD:
        stop(number)
    if any(statuses) and "NO_TEARDOWN" not in os.environ:
        stop(signal.SIGTERM)
    if None not in statuses:
        sys.exit(any(statuses))
