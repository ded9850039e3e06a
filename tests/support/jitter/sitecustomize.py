"""Pauses Python processes as a busy machine would, to bring out races. See docs/development.md."""

import atexit
import ctypes
import os
import random
import sys
import threading
import time

PAUSED_BEFORE = {
    "os.fork", "os.kill", "os.killpg", "socket.connect", "subprocess.Popen", "sys.excepthook",
}  # fmt: skip
SECONDS = (0.02, 0.2)
chance = random.SystemRandom()
thread = threading.local()


def own_side():
    if "pytest" in sys.modules:
        return "tests"
    arguments = getattr(sys, "orig_argv", [])[1:3]
    is_ours = any("rankwatch" in each and not each.endswith(".py") for each in arguments)
    return "watchers" if is_ours else "jobs"


def pause(likelihood=1.0):
    now = time.monotonic()
    # Most races need one side to be quick, so a thread is spared for a while at random.
    if now > getattr(thread, "spell_ends", 0):
        thread.spell_ends, thread.is_spared = now + 2, WANTED == "all" and chance.random() < 0.5
    if thread.is_spared or now < getattr(thread, "rested", 0) or chance.random() > likelihood:
        return
    seconds = chance.uniform(*SECONDS)
    thread.rested = now + 1.5 * seconds
    time.sleep(seconds)


def before_event(event, _):
    if event in PAUSED_BEFORE:
        pause()
    elif event == "open":
        pause(0.003)


def waking_late(wait):
    def late(*arguments, **options):
        result = wait(*arguments, **options)
        pause()
        return result

    return late


def freeze_now_and_then():
    """With the interpreter's lock held, which stops the event loop too."""
    sleep_holding_the_lock = ctypes.PyDLL(None).usleep
    while True:
        time.sleep(chance.uniform(0, 0.6 if WANTED == "all" else 0.1))
        sleep_holding_the_lock(int(1e6 * chance.uniform(*SECONDS)))


WANTED, SIDE = os.environ.get("JITTER"), own_side()
if WANTED in ("all", SIDE):
    sys.addaudithook(before_event)
    atexit.register(pause)
    os.register_at_fork(after_in_child=lambda: vars(thread).clear())
    if SIDE == "watchers":  # a job's stacks are compared
        threading.Event.wait = waking_late(threading.Event.wait)
        if "daemon" in sys.orig_argv or "rankwatch.daemon.embedded" in sys.orig_argv[-1]:
            threading.Thread(target=freeze_now_and_then, daemon=True).start()
