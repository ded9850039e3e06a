"""Follows where processes write, and how much each has written by when."""

import contextlib
import os
import threading
import time
from collections import deque
from concurrent.futures import Future

from rankwatch import linux
from rankwatch.model.last_moments import Progress
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.streams import Transcript, Writer
from rankwatch.sources import proc
from rankwatch.sources.output import Tail, find_progress
from rankwatch.sources.streams.tails import (
    MOST,
    Beginning,
    Copy,
    Identity,
    Stream,
    destination,
    open_copy,
    open_file,
    own_log,
)
from rankwatch.sources.streams.transcribing import statuses_told, transcribe
from rankwatch.sources.streams.turns import turns_of
from rankwatch.sources.streams.waker import shared_waker

_PEEK_SIZE = 4096
_READINGS = 128
_POLL_INTERVAL = 0.05
_ROUND = SECOND
_POLLS_AFTER_AN_EXEC = 20
_QUIET_AFTER = 2 * _ROUND
# inotify misses what another node writes, and a sandbox may count CPU time only in ticks.
_LONGEST_SLEEP = 30.0
_MAX_STREAMS = 256

Reading = tuple[list[Transcript], list[Writer]]


class _Process:
    def __init__(self, key: ProcessKey) -> None:
        self.key = key
        self.destinations: list[Identity | None] = [None] * 3  # of stdout, stderr and its own log
        self.readings = deque([(0, 0)], _READINGS)
        # Kept open, since a zombie's can be read but no longer opened.
        # The main thread's, since the process's own take in those of each child that it reaps.
        self.counters: int | None = None
        with contextlib.suppress(OSError):
            self.counters = os.open(f"/proc/{key.pid}/task/{key.pid}/io", os.O_RDONLY)

    def count(self) -> None:
        now = time.monotonic_ns()
        with contextlib.suppress(OSError):
            counts = b"" if self.counters is None else os.pread(self.counters, 256, 0)
            # Some sandboxes show nothing but zeros, and every Python has read something.
            if (written := proc.field(counts, b"wchar")) and not counts.startswith(b"rchar: 0\n"):
                reading = (now, int(written[0]))
                if len(self.readings) > 1 and self.readings[-2][1] == reading[1]:
                    self.readings.pop()
                self.readings.append(reading)


class Follower:
    """Has a thread of its own, so that a mount that hangs holds up only one job's output."""

    def __init__(self, uid: int, beginning: Beginning) -> None:
        self.written_at: int | None = None
        self.progress: Progress | None = None
        self.writers: list[Writer] = []  # as of that progress
        self._uid, self._beginning = uid, beginning
        self._wanted: tuple[frozenset[ProcessKey], list[Copy]] = (frozenset(), [])
        self._requests: deque[tuple[Future[Reading], bool]] = deque()
        self._wake = threading.Event()
        self._closed = False
        self._extra_polls = 0
        self._processes: dict[ProcessKey, _Process] = {}
        self._streams: dict[Identity, Stream] = {}
        self._copied: dict[Identity | None, Identity] = {}  # into the copier, and out of it
        self._opened: set[Copy] = set()
        self._cpu_times: dict[int, int | None] = {}  # by pid, before its streams were last found
        self._waker = shared_waker()
        self._followed: tuple[frozenset[ProcessKey], list[Copy]] | None = None
        self._last_round = self._peeked_at = 0
        threading.Thread(target=self._run, name="output", daemon=True).start()

    def follow(self, keys: frozenset[ProcessKey], *copies: Copy | None) -> None:
        if (wanted := (keys, list(filter(None, copies)))) != self._wanted:
            self._wanted = wanted
            self._wake.set()

    def expect_redirection(self) -> None:
        """A process has executed: it may write elsewhere now or soon, and fail within a round."""
        self._extra_polls = _POLLS_AFTER_AN_EXEC
        self._wake.set()

    def read(self, with_statuses: bool) -> "Future[Reading]":
        reading: Future[Reading] = Future()
        self._requests.append((reading, with_statuses))
        self._wake.set()
        return reading

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def _run(self) -> None:
        while not self._closed:
            self._wake.wait(self._prepare_to_wait())
            self._wake.clear()
            # At once: text is dated when it is seen, and a rank that has raised is soon reaped.
            self._poll()
            if self._waker:
                self._waker.disarm(self._wake)
            is_due = time.monotonic_ns() - self._last_round > _ROUND
            if is_due or self._requests or self._extra_polls or self._wanted != self._followed:
                with turns_of(self._uid).take(self._poll, _POLL_INTERVAL):
                    self._work()
        self._copied = {}
        self._find_streams(frozenset(), [])

    def _work(self) -> None:
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        now, wanted = time.monotonic_ns(), self._wanted
        # A process can redirect its output at any time.
        if in_full := wanted != self._followed or now - self._last_round > _ROUND:
            self._followed, self._last_round = wanted, now
        if in_full or self._extra_polls:
            cpu_times = {key.pid: linux.cpu_time(key.pid) for key in wanted[0]}
            self._extra_polls = max(self._extra_polls - 1, 0)
            if in_full or cpu_times != self._cpu_times or not all(cpu_times.values()):
                self._find_streams(*wanted)
            self._cpu_times = cpu_times
        self._poll(always_count=in_full or bool(requests))
        if in_full and (self.written_at or 0) > self._peeked_at:
            self._peeked_at, self.writers = now, self._writers()
            self.progress = find_progress(*self._tails(_PEEK_SIZE).values()) or self.progress
        if requests:
            reading = self._read(any(with_statuses for _, with_statuses in requests))
            for future, _ in requests:
                future.set_result(reading)

    def _prepare_to_wait(self) -> float:
        """Return the pause. A quiet job is not polled: the waker tells when it writes or runs."""
        written_at = self.written_at
        is_quiet = time.monotonic_ns() - (written_at or 0) > _QUIET_AFTER
        # A write to the copier's ring gives no event.
        if self._waker and is_quiet and not self._extra_polls and not self._copied:
            files = [stream.descriptor for stream in self._streams.values()]
            is_armed = self._waker.arm(self._wake, files, self._cpu_times)
            self._poll()  # for what was written just before
            if is_armed and self.written_at == written_at:
                return _LONGEST_SLEEP if all(self._cpu_times.values()) else _ROUND / SECOND
        return _POLL_INTERVAL if self._streams or self._extra_polls else _ROUND / SECOND

    def _find_streams(self, keys: frozenset[ProcessKey], copies: list[Copy]) -> None:
        # A `run` can write anything to its copy, and its command can start another user's job.
        for copy in [copy for copy in copies if copy.uid in (0, self._uid)]:
            if copy in self._opened or len(self._opened) == 2 or not (stream := open_copy(copy)):
                continue
            self._opened.add(copy)
            self._copied[stream.source] = stream.sink
            self._streams[stream.sink] = stream
            # One may have been seen writing to the copier before that was known, and be dead now.
            for known in self._processes.values():
                known.destinations = [
                    self._copied.get(identity, identity) for identity in known.destinations
                ]
        for key in self._processes.keys() - keys:
            if (counters := self._processes.pop(key).counters) is not None:
                os.close(counters)
        for key in keys:
            numbers = [1, 2, own_log(key.pid) or 2]
            found = [destination(key.pid, number) for number in numbers]
            found[2] = found[2] if numbers[2] != 2 else None
            if not any(found) or not proc.is_alive(key):
                continue
            process = self._processes[key] = self._processes.get(key) or _Process(key)
            # An exit can take the descriptors away between the two reads.
            process.destinations = [
                self._copied.get(identity, identity) if identity else earlier
                for identity, earlier in zip(found, process.destinations, strict=True)
            ]
            for number, identity in zip(numbers, process.destinations, strict=True):
                is_unread = identity and identity not in self._streams
                if identity and is_unread and len(self._streams) < _MAX_STREAMS:
                    file = open_file(key.pid, number, identity, self._uid, self._beginning)
                    self._streams |= {identity: file} if file else {}
        used = {
            identity for process in self._processes.values() for identity in process.destinations
        }
        for identity in self._streams.keys() - used - set(self._copied.values()):
            os.close(self._streams.pop(identity).descriptor)

    def _poll(self, always_count: bool = False) -> None:
        has_grown = False
        for stream in self._streams.values():
            with contextlib.suppress(OSError):
                has_grown |= stream.has_grown()
        if has_grown:
            self.written_at = time.monotonic_ns()
        for process in self._processes.values() if has_grown or always_count else ():
            process.count()

    def _tails(self, most: int) -> dict[Identity, Tail | None]:
        tails = {}
        for identity, stream in self._streams.items():
            with contextlib.suppress(OSError):
                tails[identity] = stream.tail(most)
        return tails

    def _read(self, with_statuses: bool) -> Reading:
        transcripts = []
        for identity, tail in self._tails(MOST).items():
            transcript = transcribe(tail) if tail else Transcript(0)
            told = statuses_told(tail) if tail and with_statuses else []
            transcripts.append(transcript.replace(identity=identity, told=told))
        for process in self._processes.values():
            process.count()
        return transcripts, self._writers()

    def _writers(self) -> list[Writer]:
        return [
            Writer(
                process.key,
                process.destinations[0],
                process.destinations[1],
                list(process.readings),
                process.destinations[2],
            )
            for process in self._processes.values()
        ]
