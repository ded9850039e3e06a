"""Keys and signals, as what the person at the terminal wishes."""

import os
import select
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_KEYBOARD = 0
_QUITTING = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP}
_QUITTING_KEYS = set(b"qQ")


class Terminal:
    """Signals only wake `wait`, so none can land in the middle of restoring the terminal."""

    def __init__(self) -> None:
        self._has_keys = os.isatty(_KEYBOARD)
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (*_QUITTING, signal.SIGWINCH, signal.SIGTSTP):
            signal.signal(number, lambda *_: None)

    @contextmanager
    def taking_keys(self) -> Iterator[None]:
        """Makes keys arrive one by one, without echo."""
        if not self._has_keys:
            yield
            return
        before = termios.tcgetattr(_KEYBOARD)
        try:
            tty.setcbreak(_KEYBOARD, termios.TCSADRAIN)
            yield
        finally:
            with suppress(termios.error):  # it has hung up
                termios.tcsetattr(_KEYBOARD, termios.TCSADRAIN, before)

    def wake(self) -> None:
        """Ends the current wait. Any thread may call it."""
        with suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def wait(self) -> str:
        """Waits for the next action, and returns it: 'draw', 'suspend' or 'quit'."""
        ready, _, _ = select.select([self._woken, *[_KEYBOARD] * self._has_keys], [], [])
        signals = set(os.read(self._woken, 4096)) if self._woken in ready else set()
        if signals & _QUITTING or (_KEYBOARD in ready and _typed_quit()):
            return "quit"
        return "suspend" if signal.SIGTSTP in signals else "draw"

    def suspend(self) -> None:
        """Returns at `fg`."""
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)


def _typed_quit() -> bool:
    try:
        keys = os.read(_KEYBOARD, 4096)
    except OSError:
        return True
    # F2 sends an escape that ends in Q.
    return not keys or (not keys.startswith(b"\x1b") and not _QUITTING_KEYS.isdisjoint(keys))
