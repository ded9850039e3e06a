"""Waits for a change that nothing announces."""

import time

# Below pytest's own timeout, so that the failure says what never happened.
DEADLINE = 180
FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.05


def wait_until(condition, what):
    """Calls `condition` until it gives something true, and returns that.

    It sleeps in between, which leaves the CPU to the processes that are waited for.
    """
    end, pause = time.monotonic() + DEADLINE, FIRST_PAUSE
    while not (result := condition()):
        assert time.monotonic() < end, f"waited {DEADLINE} s for {what}"
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)
    return result
