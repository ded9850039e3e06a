"""Saves a checkpoint when rankwatch warns that memory will run out, and exits to be restarted.

It needs no daemon and no privileges. Its "training" leaks on purpose, so give it a limit:

    systemd-run --user --scope -p MemoryMax=300M rankwatch run -- python checkpoint_on_warning.py

With several ranks, each gets the warning, but at a step of its own. Before a save that is a
collective, agree on it: all_reduce the flag with MAX.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import rankwatch

CHECKPOINT = Path("checkpoint.json")
STEPS = 600
LEAK = 400_000  # bytes a step
TRY_AGAIN = os.EX_TEMPFAIL


def flag_for_memory_warning() -> threading.Event:
    """A thread does the waiting, so that no step ever waits for rankwatch."""
    warned = threading.Event()

    def listen() -> None:
        try:
            for event in rankwatch.Client().events(pid=os.getpid()):
                if event.kind == "memory_warning":
                    print(f"rankwatch: {event.summary}", file=sys.stderr)
                    warned.set()
        except rankwatch.RankwatchError as error:
            print(f"training goes on without memory warnings: {error}", file=sys.stderr)

    threading.Thread(target=listen, daemon=True).start()
    return warned


def save(step: int) -> None:
    draft = CHECKPOINT.with_suffix(".new")
    draft.write_text(json.dumps({"step": step}))
    draft.replace(CHECKPOINT)


def train() -> int:
    memory_runs_out = flag_for_memory_warning()
    done = json.loads(CHECKPOINT.read_text())["step"] if CHECKPOINT.exists() else 0
    leaked = []
    for step in range(done + 1, STEPS + 1):
        leaked.append(b"x" * LEAK)
        time.sleep(0.1)
        if memory_runs_out.is_set():
            save(step)
            print(f"saved step {step}; start me again to go on")
            return TRY_AGAIN
    print(f"finished step {STEPS}")
    return 0


if __name__ == "__main__":
    sys.exit(train())
