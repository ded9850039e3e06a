"""Tells a signal to `run` alone from one to its whole process group or cgroup."""

import contextlib
import signal
import subprocess
import time

# systemd and Slurm signal a job's processes one after the other.
_TIME_TO_REACH_THE_WITNESS = 0.02


class Witness:
    """An idle `cat` that inherits blocked signals, so /proc shows each one that it was sent.

    Its name differs from ours, so that `pkill rankwatch` counts as reaching only `run`.
    """

    def __init__(self) -> None:
        self._process = self._start()
        self._unclaimed: set[int] = set()

    def got(self, number: int) -> bool | None:
        """None where there is no witness."""
        if number not in self._unclaimed and number not in self._pending(self._process):
            time.sleep(_TIME_TO_REACH_THE_WITNESS)
        if self._pending(self._process):
            # A pending signal cannot be cleared from outside, so a fresh witness takes over.
            old, self._process = self._process, self._start()
            missed = signal.sigpending() - self._pending(self._process)
            self._unclaimed |= self._pending(old) & ({number} | missed)
            self._end(old)
        if number in self._unclaimed:
            if number not in signal.sigpending():
                self._unclaimed.discard(number)
            return True
        if self._process and self._process.poll() is not None:
            self._process = self._start()
            return None
        return False if self._process else None

    def dismiss(self) -> None:
        self._end(self._process)

    @staticmethod
    def _start() -> "subprocess.Popen[bytes] | None":
        try:
            nowhere = subprocess.DEVNULL
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
        except OSError:
            return None

    @staticmethod
    def _end(process: "subprocess.Popen[bytes] | None") -> None:
        if process:
            process.kill()
            process.communicate()

    @staticmethod
    def _pending(process: "subprocess.Popen[bytes] | None") -> set[int]:
        with (
            contextlib.suppress(OSError),
            open(f"/proc/{process and process.pid}/status") as status,
        ):
            for line in status:
                if line.startswith("ShdPnd:"):
                    mask = int(line.split()[1], 16)
                    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}
        return set()
