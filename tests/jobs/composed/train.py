"""The trainer of a composed job. It follows the plan.json of its folder."""

import atexit
import logging
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback

from faults import await_note, die, note, plan

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
IS_CHOSEN = plan.rank % WORLD_SIZE == RANK
TOTAL = plan.steps if plan.ending == "healthy" else 100
USES_LOGGER = plan.logging in ("logger", "log_file")
NAN_LINES = [
    "Loss is nan, stopping training",
    "NaN loss detected at step {}, aborting",
    "loss is inf at iteration {}; exiting",
    "Non-finite loss at step {}: nan",
]


class OutOfMemoryError(RuntimeError):
    __module__ = "torch"


def set_up_logging():
    file = f"train{RANK}.log"
    if plan.logging == "redirected":
        sys.stdout = sys.stderr = open(file, "w", buffering=1)  # noqa: SIM115
    elif plan.logging == "buffered":
        sys.stdout.reconfigure(line_buffering=False)
    elif plan.logging == "atexit":
        atexit.register(print_summary)
    logging.basicConfig(
        filename=file if plan.logging == "log_file" else None,
        format="%(asctime)s %(levelname)s %(message)s",
        level=logging.INFO,
    )


def print_summary():
    time.sleep(0.3)
    for number in range(30):
        print(f"wandb:   train/metric_{number} 0.5", file=sys.stderr)


def say(text, level=logging.INFO):
    if USES_LOGGER:
        logging.log(level, text)
    else:
        print(text, flush=plan.logging != "buffered")


def log_exception(text):
    if USES_LOGGER:
        logging.exception(text)
    else:
        traceback.print_exc()


def show_step(step):
    loss = 3 / (step + 1)
    if plan.logging == "bar":
        bar = f"{100 * step // TOTAL:3}%|{'█' * (10 * step // TOTAL):10}| {step}/{TOTAL}"
        sys.stderr.write(f"\r{bar} [00:01<00:09,  8.21it/s, loss={loss:.3f}]")
        sys.stderr.flush()
    else:
        say(f"step {step} loss {loss:.4f}")


def upload_metrics():
    raise TimeoutError("the metrics were not uploaded")


def survive(event):
    if event == "traceback":
        try:
            os.stat("data/img_0042.jpg")
        except OSError:
            log_exception("skipping a bad sample")
    elif event == "sandbox_segfault":
        subprocess.run([sys.executable, "-S", "-c", "import ctypes; ctypes.string_at(8)"])
    elif event == "sandbox_raise":
        subprocess.run([sys.executable, "-S", "-c", "print(1 / 0)"])
    elif event == "thread":
        threading.Thread(target=upload_metrics).start()
    elif event == "sigusr1":
        signal.signal(signal.SIGUSR1, lambda *_: say("saving a checkpoint"))
        subprocess.run(["sh", "-c", f"kill -USR1 {os.getpid()}"])


def from_thread():
    def prefetch():
        for step in range(plan.steps):
            batches.put(step)
        die("raise")

    batches = queue.Queue(1)
    threading.Thread(target=prefetch, daemon=True).start()
    return lambda _: batches.get(timeout=0.6)


def from_worker():
    import multiprocessing

    def work():
        while (step := theirs.recv()) < plan.steps:
            theirs.send(step)
        die(plan.death)

    def fetch(step):
        ours.send(step)
        try:
            return ours.recv()
        except EOFError as error:
            worker.join()
            if plan.variant:
                raise
            text = f"DataLoader worker (pid(s) {worker.pid}) exited unexpectedly"
            raise RuntimeError(text) from error

    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    theirs.close()
    return fetch


def ask_server(step):
    import http.client

    connection = http.client.HTTPConnection("127.0.0.1", int(await_note("port")))
    connection.request("GET", f"/{step}")
    connection.getresponse().read()


def meet():
    """A bare descriptor, which stays open until the exit, as a process group's does."""
    if RANK:
        return socket.create_connection(("127.0.0.1", int(await_note("master")))).detach()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        note("master", listener.getsockname()[1])
        return listener.accept()[0].detach()


def all_reduce(peer):
    try:
        os.write(peer, b".")
        if os.read(peer, 1):
            return
    except ConnectionError:
        pass
    if plan.peer == "waits":  # as with NCCL
        time.sleep(60)
    raise RuntimeError(
        "[../third_party/gloo/gloo/transport/tcp/pair.cc:534] "
        "Connection closed by peer [127.0.0.1]:41873"
    )


def end(step):
    note("culprit", os.getpid())
    if plan.ending == "caught":
        try:
            die("raise")
        except Exception:
            log_exception("training failed")
            sys.exit(plan.status)
    elif plan.ending == "cuda_oom":
        raise OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 3.10 GiB. GPU 0 has a total capacity of "
            "23.50 GiB of which 1.20 GiB is free."
        )
    elif plan.ending == "nan":
        say(NAN_LINES[plan.wording % len(NAN_LINES)].format(step), logging.ERROR)
        sys.exit(plan.status)
    elif plan.ending == "status":
        (os._exit if plan.variant else sys.exit)(plan.status)
    elif plan.ending == "killed_by_child":
        watchdog = "import os, time; time.sleep(0.2); os.kill(os.getppid(), 9)"
        subprocess.run([sys.executable, "-c", watchdog])
    die(plan.ending)


def train():
    sources = {"thread": from_thread, "worker": from_worker}
    fetch = sources[plan.ending]() if IS_CHOSEN and plan.ending in sources else int
    peer = meet() if WORLD_SIZE > 1 else None
    note("started")
    for step in range(TOTAL):
        fetch(step)
        if plan.helper in ("term", "kill", "left"):
            ask_server(step)
        if 0 < step <= len(plan.earlier) and plan.earlier_rank % WORLD_SIZE == RANK:
            survive(plan.earlier[step - 1])
        if IS_CHOSEN and step == plan.steps and plan.ending != "server":
            end(step)
        time.sleep(0.12)
        if peer:
            all_reduce(peer)
        if RANK == 0 or plan.all_print:
            show_step(step)
    note("finished")


set_up_logging()
train()
