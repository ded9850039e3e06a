"""Finds whether a process works, waits for its peers, or sleeps on something else. Can block."""

import contextlib
import os
import re
from collections import Counter
from typing import BinaryIO

from rankwatch.model.pace import NETWORK, PAGING, RUNNING, SLEEPING, STOPPED, STORAGE, WAITING
from rankwatch.model.process import ProcessKey
from rankwatch.model.report import Frame
from rankwatch.sources import proc
from rankwatch.sources.bpf.code_samples import CodeSamples, threads_of
from rankwatch.sources.code_map import CodeMap
from rankwatch.sources.job_files import rights_of
from rankwatch.sources.python.frames import StackFollower
from rankwatch.sources.python.memory_access import open_memory
from rankwatch.sources.rank_state import CALL_KINDS

_STACK_BYTES = 1024
_WAITING_CALLS = ("lock", "sleep", "select", "input")
_WAITING_CODE = re.compile(r"torch/(distributed|autograd|nn/parallel|cuda)/")
_STOPPING = re.compile(rb"signal_stop|get_signal|ptrace_stop|freezer|refrigerator")
_IN_STORAGE = re.compile(rb"io_schedule|folio_wait|wait_on_page|rpc_wait|bio_wait|request_wait")


class ProcessStates:
    """Holds a process's files open until it is closed. Raises OSError if it cannot be read.

    Close to an OOM kill, as a rank is that swaps under a limit, only its system calls are read.
    """

    def __init__(self, key: ProcessKey, caller: int = 0) -> None:
        """`caller` is the thread that calls collectives, as the process itself numbers it."""
        self.key, self._caller = key, caller
        self._thread_count = len(proc.threads(key.pid))
        self.threads = threads_of(key.pid, caller)
        self._code = CodeMap(key.pid)
        # By call, stack pointer and instruction, so that a sample seldom reads the memory.
        self._known: dict[tuple[bytes, ...], str] = {}
        self._spins: CodeSamples | None = None
        self._spin_rate = 0.0
        self._running: Counter[str] = Counter()
        self._stacks: StackFollower | None = None
        self._sleeps_in_driver = self._has_sought_stacks = self.has_guessed = False
        with contextlib.ExitStack() as files:
            memory = open_memory(key)
            self._memory = files.enter_context(memory) if memory else None
            try:
                self._files = self._open("syscall", files)
                self._sees_calls = True
            except OSError:  # Yama allows that only to an ancestor
                self._files, self._sees_calls = self._open("wchan", files), False
            self.is_whole = bool(self._memory and self._code.kinds and rights_of(key.pid))
            if not proc.is_alive(key):
                raise ProcessLookupError
            if not self.is_whole:  # it may be a setuid program by now
                self._memory = None
            self.close = files.pop_all().close

    def is_current(self, caller: int) -> bool:
        """Whether opening it again would show nothing new. CUDA and autograd bring threads."""
        now = caller, len(proc.threads(self.key.pid))
        return now == (self._caller, self._thread_count) and not self.has_guessed

    @property
    def uses_gpu(self) -> bool:
        return "driver" in self._code.kinds

    @property
    def stacks(self) -> StackFollower | None:
        """Sought once in each interval until it is found, since a reading can fail by chance."""
        if self._memory and not self._stacks and not self._has_sought_stacks:
            self._has_sought_stacks = True
            self._stacks = StackFollower.of(self.key, self._memory.fileno(), self._caller)
        return self._stacks

    def begin(self, per_second: float) -> None:
        """Starts an interval with about so many samples a second."""
        self._known.clear()
        self._has_sought_stacks = False
        self._running.clear()
        self.has_guessed = not self.is_whole
        if self.uses_gpu and per_second != self._spin_rate:
            self._spin_rate = per_second
            self._spins = CodeSamples(self.key.pid, self.threads, per_second, self._code)

    def sample(self, in_detail: bool = False) -> str:
        """Returns its state. Only `in_detail` is other sleeping told apart."""
        lines = [(os.pread(file.fileno(), 256, 0), folder) for file, folder in self._files]
        if any(line in (b"running\n", b"0") for line, _ in lines):
            return RUNNING
        # PyTorch's own threads always wait when they do not run.
        states = [self._asleep(line, folder, in_detail) for line, folder in lines if folder]
        return min(states, key=lambda state: (state != WAITING, state == SLEEPING))

    def collect_spins(self) -> None:
        """Empties the kernel's buffer of samples, which holds about a hundred."""
        for samples in self._spins.take() if self._spins else ():
            self._running += samples

    def spinning_share(self) -> float:
        """Returns the share of its running that was a wait for its GPU, for which CUDA spins.

        Where perf_event_open is denied that is taken to be all, so a rank that computes is missed.
        """
        self.collect_spins()
        if self._spins and self._spins.works:
            return self._running["driver"] / max(self._running.total(), 1)
        return float(self.uses_gpu and not self._sleeps_in_driver)

    def _open(self, name: str, files: contextlib.ExitStack) -> list[tuple[BinaryIO, str | None]]:
        opened: list[tuple[BinaryIO, str | None]] = []
        for thread in self.threads:
            folder = f"/proc/{self.key.pid}/task/{thread}"
            file = files.enter_context(proc.open_file(f"{folder}/{name}"))
            file.read(256)  # permission is checked here
            name_of_thread = proc.read_file(f"{folder}/comm") or b""
            is_pytorchs = thread != self.key.pid and name_of_thread.startswith(b"pt_")
            opened.append((file, None if is_pytorchs else folder))
        return opened

    def _asleep(self, line: bytes, folder: str, in_detail: bool) -> str:
        if not self._sees_calls:
            return self._by_function(line)
        call = line.split()
        kind = CALL_KINDS.get(int(call[0]))
        if in_detail and _STOPPING.search(proc.read_file(f"{folder}/wchan") or b""):
            return STOPPED
        if kind not in _WAITING_CALLS:
            return self._blocked(kind, call) if in_detail else SLEEPING
        if (place := (call[0], call[-2], call[-1])) not in self._known:
            if not (caller := self._caller_of(call)):
                self.has_guessed = True
                return WAITING if kind == "lock" else SLEEPING
            state = WAITING if caller in ("driver", "torch") else SLEEPING
            if proc.read_file(f"{folder}/syscall") != line:  # it has woken up meanwhile
                return state
            self._sleeps_in_driver |= caller == "driver"
            self._known[place] = state
        return self._known[place]

    def _caller_of(self, call: list[bytes]) -> str | None:
        """Returns the kind of code that has made the call, if that can be read."""
        if (kind := self._code.kind_at(int(call[-1], 16))) != "system":
            return kind
        with contextlib.suppress(OSError, OverflowError):
            if self._memory:
                memory, top = self._memory.fileno(), int(call[-2], 16)
                stack = proc.read_at(self.key.pid, memory, _STACK_BYTES, top)
                return self._code.caller_in(stack) or "other"
        return None

    def _blocked(self, kind: str | None, call: list[bytes]) -> str:
        if call[0] == b"-1":
            return PAGING
        if kind in ("read", "write"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{self.key.pid}/fd/{int(call[1], 16)}")
                if target.startswith("socket:"):
                    return NETWORK
                return STORAGE if re.match("/(?!dev/(pts|tty))", target) else SLEEPING
        return STORAGE if kind in ("file", "path") else NETWORK if kind == "socket" else SLEEPING

    def _by_function(self, function: bytes) -> str:
        """Goes by the kernel's function and the Python line, which show fewer kinds of waiting."""
        if b"futex" in function:
            stack: list[Frame] = self.stacks.frames() if self.stacks else []
            return WAITING if stack and _WAITING_CODE.search(stack[0].file) else SLEEPING
        if _STOPPING.search(function):
            return STOPPED
        return STORAGE if _IN_STORAGE.search(function) else SLEEPING
