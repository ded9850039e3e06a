"""Passes on to the command the signals that reached only `run`, not its group or cgroup.

A signal to a process group or a whole cgroup reaches the command by itself, and relaying it would
deliver it twice. Its siginfo looks like any other's, so a witness process next to `run` tells.
"""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from rankwatch.cli.run.terminal import Terminal
from rankwatch.sources import proc

# systemd and Slurm signal a job's processes one after the other.
_TIME_TO_REACH_THE_WITNESS = 0.02

_UNCATCHABLE = {signal.SIGKILL, signal.SIGSTOP}
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_REQUESTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SI_KERNEL = 0x80
# A user's groups come before the signals, and can be thousands.
_MAX_STATUS = 1 << 20


class Witness:
    """An idle `cat` that inherits blocked signals, so /proc shows each one that it was sent.

    Its name differs from ours, so that `pkill rankwatch` counts as reaching only `run`.
    """

    def __init__(self) -> None:
        self._process = self._start()
        self._unclaimed: set[int] = set()

    def got(self, number: int) -> bool | None:
        """Whether the signal reached the witness too. None where there is no witness."""
        reached = self.got_which({number})
        return None if reached is None else bool(reached)

    def got_which(self, numbers: set[int]) -> set[int] | None:
        """Returns those of the signals that reached the witness too, after one wait for all."""
        if numbers - self._unclaimed - self._pending(self._process):
            time.sleep(_TIME_TO_REACH_THE_WITNESS)
        if self._pending(self._process):
            # A pending signal cannot be cleared from outside, so a fresh witness takes over.
            old, self._process = self._process, self._start()
            missed = signal.sigpending() - self._pending(self._process)
            self._unclaimed |= self._pending(old) & (numbers | missed)
            self._end(old)
        if reached := numbers & self._unclaimed:
            self._unclaimed -= reached - signal.sigpending()
            return reached
        if self._process and self._process.poll() is not None:
            self._process = self._start()
            return None
        return set() if self._process else None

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
        return _signals_in_status(process.pid, b"ShdPnd") if process else set()


class Relay:
    def __init__(self, child: int, on_signal: Callable[[signal.struct_siginfo], None]) -> None:
        self._child = child
        self._on_signal = on_signal
        self._awaited = signal.valid_signals() - _UNCATCHABLE
        signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)
        self._witness = Witness()
        self._terminal = Terminal(child)

    def until_exit(self) -> int:
        """Returns the command's wait status without reaping it."""
        stop_request = None
        changes = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        while (
            not (state := os.waitid(os.P_PID, self._child, changes))
            or state.si_code == os.CLD_STOPPED
        ):
            # Whoever stopped just the command will continue just that; a shell needs to be told.
            if state and (stop_request or (state.si_status in _STOPS and self._terminal.is_ours())):
                os.waitid(os.P_PID, self._child, os.WSTOPPED | os.WNOHANG)
                _stop_self(stop_request or state.si_status)
                stop_request = None
            self._terminal.follow_command()
            pause = self._terminal.poll_interval()
            received = (
                signal.sigtimedwait(self._awaited, pause)
                if pause
                else signal.sigwaitinfo(self._awaited)
            )
            arrived = self._take_all(received)
            for each in arrived:
                self._tell(each)
                if each.si_signo in _STOPS or each.si_signo == signal.SIGCONT:
                    stop_request = each.si_signo if each.si_signo in _STOPS else None
            if arrived:
                reached = self._witness.got_which({each.si_signo for each in arrived})
                for each in arrived:
                    self._pass_on(each, reached)

        self._terminal.take_back()
        for each in self._take_all(None):
            self._tell(each)
        self._witness.dismiss()
        return state.si_status << 8 if state.si_code == os.CLD_EXITED else state.si_status

    def abandon(self) -> None:
        self._witness.dismiss()

    def _take_all(self, first: signal.struct_siginfo | None) -> list[signal.struct_siginfo]:
        """Takes one of each pending signal: the kernel hands out the lowest, however often sent."""
        others = signal.sigpending() - {first.si_signo if first else 0}
        taken = [first, *(signal.sigtimedwait([number], 0) for number in sorted(others))]
        return [
            each
            for each in taken
            if each and each.si_signo != signal.SIGCHLD and each.si_pid != os.getpid()
        ]

    def _tell(self, received: signal.struct_siginfo) -> None:
        """Leaves out a signal that the job ignores, which so cannot be taken for its cause."""
        if received.si_signo == signal.SIGWINCH or not _is_ignored(received.si_signo, self._child):
            self._on_signal(received)

    def _pass_on(self, received: signal.struct_siginfo, reached: set[int] | None) -> None:
        number = received.si_signo
        if reached is not None:
            reached_group = number in reached
        else:
            # Of the terminal's signals only a hangup goes to the session's leader alone.
            alone = number == signal.SIGHUP and os.getsid(0) == os.getpid()
            reached_group = received.si_code == _SI_KERNEL and not alone
        # One that the command sent to its parent would not have come back to it either.
        if received.si_pid == self._child:
            return
        with contextlib.suppress(OSError):
            if not reached_group:
                os.kill(self._child, number)
            elif os.getpgid(self._child) == self._child:
                self._terminal.follow_command()
                os.killpg(self._child, number)


def _is_ignored(number: int, top: int) -> bool:
    """By the process and its descendants: under nohup, torchrun still heeds SIGHUP."""
    pids = [top]
    for pid in pids:
        if number not in _signals_in_status(pid, b"SigIgn") and (pid == top or proc.stat(pid)):
            return False
        pids += map(int, (proc.read_file(f"/proc/{pid}/task/{pid}/children") or b"").split())
    return True


def _signals_in_status(pid: int, name: bytes) -> set[int]:
    status = proc.read_file(f"/proc/{pid}/status", _MAX_STATUS) or b""
    mask = int(next(iter(proc.field(status, name)), b"0"), 16)
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def start_thread(work: Callable[[], object]) -> bool:
    """Starts optional work in a thread that takes no signals, and returns whether that worked."""

    def quietly() -> None:
        with contextlib.suppress(Exception):
            work()

    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=quietly, daemon=True).start()
    except Exception:
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return True


def unless_interrupted(wait: Callable[[], object]) -> None:
    """Calls `wait` until a stop signal comes, which after the command's end is meant for `run`."""
    heeded = [number for number in _REQUESTS if signal.getsignal(number) != signal.SIG_IGN]
    for number in heeded:
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, heeded)
            wait()
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, heeded)


def _stop_self(number: int) -> None:
    """Stops this process, so that the shell sees the job stop."""
    previous = signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    signal.signal(number, previous)
