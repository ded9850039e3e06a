"""Runs cells in a Jupyter kernel, as a notebook's server does: notebook.py STEPS [segfault]"""

import contextlib
import queue
import sys

from jupyter_client.manager import start_new_kernel

SET_UP = """
import ctypes, time, torch

def train(steps, crashes):
    model = torch.nn.Linear(4, 1)
    for step in range(steps):
        loss = model(torch.randn(2, 4)).square().mean()
        loss.backward()
        print({"loss": loss.item()}, flush=True)
        time.sleep(0.2)
    if crashes:
        ctypes.string_at(8)
"""


def run(cell):
    """Prints its output, and restarts the kernel if that dies."""
    request = client.execute(cell)
    while manager.is_alive():
        with contextlib.suppress(queue.Empty):
            message = client.get_iopub_msg(timeout=0.2)
            print(message["content"].get("text", ""), end="", flush=True)
            is_idle = message["content"].get("execution_state") == "idle"
            if is_idle and message["parent_header"].get("msg_id") == request:
                return
    manager.restart_kernel(now=True)
    client.wait_for_ready(120)


manager, client = start_new_kernel(startup_timeout=120)
client.execute_interactive("{}['a mistake in a cell']")  # the kernel lives on
run(SET_UP)
run(f"train({sys.argv[1]}, {'segfault' in sys.argv})")
client.stop_channels()
manager.shutdown_kernel()
