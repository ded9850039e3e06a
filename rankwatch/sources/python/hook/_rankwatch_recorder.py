"""Records a process's uncaught exceptions, and the stacks of its crash, in a file of its own.

It runs inside the job, on CPython 3.8 and later. It never raises, and imports nothing at a failure,
when descriptors may have run out. hook_records.py reads what it writes.
"""

# ruff: noqa: SIM105 (contextlib takes a while to import)

import _thread
import atexit
import faulthandler
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any

_APPENDING = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW
_MAX_THREAD_RECORDS = 64
_MAX_CHAIN = 5
_MAX_FRAMES = 256
_HALF_MESSAGE = 8000
_CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
_TOPS = ("<module>", "_run_module_as_main")


def _quietly(work: "Callable[..., object]", *arguments: object) -> None:
    try:
        work(*arguments)
    except Exception:
        pass


def start() -> None:
    _quietly(lambda: _Recorder(os.environ["RANKWATCH_HOOK_FOLDER"]).install())


class _Recorder:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._descriptor = _unused_descriptor()
        self._open()

    def install(self) -> None:
        self._chain_to_excepthook()
        self._chain_to_thread_excepthook()
        # In case the job's own excepthook replaces ours.
        atexit.register(_quietly, self._record_main_thread)
        os.register_at_fork(after_in_child=lambda: _quietly(self._after_fork))
        if not faulthandler.is_enabled():
            _record_crashes(self._descriptor)

    def _open(self) -> None:
        self._has_raised, self._thread_records = False, 0
        with open("/proc/self/stat", "rb", buffering=0) as stat:
            started = int(stat.read().rpartition(b") ")[2].split()[19])
        self._path = f"{self._folder}/{os.getpid()}-{started}"
        self._take(os.open(self._path, _APPENDING | os.O_CREAT, 0o600))

    def _take(self, opened: int) -> None:
        if opened != self._descriptor:
            try:
                os.dup2(opened, self._descriptor, inheritable=False)
            finally:
                os.close(opened)
        self._file = os.fstat(self._descriptor)

    def _has_its_file(self) -> bool:
        """The job may have closed the descriptor, and even opened another file under its number."""
        descriptor = self._descriptor
        return _is_open(descriptor) and os.path.samestat(os.fstat(descriptor), self._file)

    def _after_fork(self) -> None:
        if self._has_its_file():
            os.close(self._descriptor)  # a crash here is not the parent's
        self._path = ""
        if not _is_open(self._descriptor):
            self._open()

    def _chain_to_excepthook(self) -> None:
        previous = sys.excepthook

        def excepthook(*raised: "Any") -> None:
            _quietly(self._record_main_thread)
            previous(*raised)

        # Some libraries install their own hook only while these two are the same.
        if previous is sys.__excepthook__:
            sys.__excepthook__ = excepthook
        sys.excepthook = excepthook

    def _chain_to_thread_excepthook(self) -> None:
        """`threading` is slow to import, and takes its hook from `_thread` when it is."""
        threading = sys.modules.get("threading")
        previous = threading.excepthook if threading else vars(_thread)["_excepthook"]

        def excepthook(raised: "Any") -> None:
            _quietly(self._record_thread, raised)
            previous(raised)

        if not threading:
            vars(_thread)["_excepthook"] = excepthook
            return
        for name in ("excepthook", "__excepthook__"):
            if getattr(threading, name, None) is previous:
                setattr(threading, name, excepthook)

    def _record_main_thread(self) -> None:
        error = getattr(sys, "last_value", None)
        if error is None or self._has_raised or hasattr(sys, "ps1"):
            return
        # pytest and IPython leave errors there that they have caught, further down the stack.
        trace = getattr(sys, "last_traceback", None)
        top = trace and trace.tb_frame
        if not top or (not top.f_back and top.f_code.co_name in _TOPS):
            self._has_raised = True
            self._write("", error, trace)

    def _record_thread(self, raised: "Any") -> None:
        if raised.exc_type is not SystemExit and self._thread_records < _MAX_THREAD_RECORDS:
            self._thread_records += 1
            name = " ".join(str(getattr(raised.thread, "name", "")).split())[:200]
            self._write(name or "unnamed", raised.exc_value, raised.exc_traceback)

    def _write(self, thread: str, error: BaseException, trace: "TracebackType | None") -> None:
        text = f"raised {time.monotonic_ns()} {thread}\n{_format_chain(error, trace)}"
        if not _is_open(self._descriptor):
            self._take(os.open(self._path, _APPENDING))
        if self._has_its_file():
            record = text.replace("\0", " ").encode(errors="backslashreplace")
            os.write(self._descriptor, b"\0" + record + b"\0")


def _record_crashes(descriptor: int) -> None:
    """Takes faulthandler while the job does not use it. It can write to only one file."""
    enable, disable = faulthandler.enable, faulthandler.disable
    is_the_jobs = False

    def enable_for_job(*arguments: "Any", **options: "Any") -> None:
        nonlocal is_the_jobs
        enable(*arguments, **options)
        is_the_jobs = True

    def disable_for_job() -> bool:
        nonlocal is_the_jobs
        was_the_jobs, is_the_jobs = is_the_jobs, False
        disable()
        return was_the_jobs

    enable(descriptor)
    vars(faulthandler).update(
        enable=enable_for_job, disable=disable_for_job, is_enabled=lambda: is_the_jobs
    )


def _unused_descriptor() -> int:
    """Returns a high one, so that the job's own files get the numbers that they would have."""
    limit = min(os.sysconf("SC_OPEN_MAX"), 1024)
    return next(number for number in range(limit - 1, 2, -1) if not _is_open(number))


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True


def _format_chain(error: BaseException, trace: "TracebackType | None") -> str:
    blocks = [_format(error, trace)]
    while len(blocks) < _MAX_CHAIN:
        earlier = error.__cause__
        if earlier is None and not error.__suppress_context__:
            earlier = error.__context__
        if earlier is None and type(error).__name__.endswith("ExceptionGroup"):
            earlier = getattr(error, "exceptions", [None])[0]
        if earlier is None:
            break
        error = earlier
        blocks.append(_format(error, error.__traceback__))
    return _CAUSED.join(reversed(blocks))


def _format(error: BaseException, trace: "TracebackType | None") -> str:
    """Formats it as Python does, without the lines of source."""
    frames = []
    while trace:
        code = trace.tb_frame.f_code
        line = max(trace.tb_lineno or 0, 0)
        frames.append(f'  File "{code.co_filename}", line {line}, in {code.co_name}\n')
        trace = trace.tb_next
    del frames[1 : 1 - _MAX_FRAMES]
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    try:
        message = str(error)
    except Exception:
        message = "<exception str() failed>"
    if len(message) > 2 * _HALF_MESSAGE:
        # At a space, since half of a secret would not be recognised and masked.
        start, end = message[:_HALF_MESSAGE], message[-_HALF_MESSAGE:]
        message = f"{start} ... {end.partition(' ')[2]}"
    header = "Traceback (most recent call last):\n"
    return f"{header}{''.join(frames)}{module}{kind.__qualname__}: {message}\n"
