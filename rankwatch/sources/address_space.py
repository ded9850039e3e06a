"""Reads a process's mappings. That takes its memory lock, so it can block and is done sparingly."""

import re
import time
from collections import Counter

from rankwatch.model.events import FilesMapped, WorkersMeasured
from rankwatch.model.masking import mask_text
from rankwatch.model.memory import LARGE_FILE, WorkersReading
from rankwatch.model.process import ProcessKey
from rankwatch.model.report import FileUse
from rankwatch.model.text import decode
from rankwatch.sources import proc
from rankwatch.sources.rights import rights_of

MAX_FILES = 8
_MAX_MAPS = 4 << 20
_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) ..(.). \w+ \S+ \d+ +(/.*)$", re.M)
_PACKAGE = re.compile(rb"/(?:site|dist)-packages/(\w+)/")
_NOT_DATA = re.compile(rb"/dev/(?!shm/)|/SYSV|/memfd:|/usr/lib/locale/")


def mapped_files(key: ProcessKey) -> FilesMapped | None:
    try:
        with open(f"/proc/{key.pid}/maps", "rb") as maps:
            mappings = _FILE_MAPPING.findall(maps.read(_MAX_MAPS))
    except OSError:
        return None
    code = {path for _, _, executable, path in mappings if executable == b"x"}
    if not code or not rights_of(key.pid):  # it is exiting, or closed to its user
        return None
    sizes: Counter[bytes] = Counter()
    for start, end, _, path in mappings:
        if path not in code and not _NOT_DATA.match(path):
            sizes[path] += int(end, 16) - int(start, 16)
    files = [
        FileUse(mask_text(decode(path)), size, "mapped")
        for path, size in sizes.most_common(MAX_FILES)
        if size >= LARGE_FILE
    ]
    packages = {decode(match[1]) for path in code if (match := _PACKAGE.search(path))}
    return FilesMapped(key, time.monotonic_ns(), files, sorted(packages))


def measure_workers(rank: ProcessKey, workers: list[ProcessKey], exactly: bool) -> WorkersMeasured:
    """`exactly` walks their page tables, the only way to count a shared page once."""
    sizes = [size for worker in workers if (size := proc.anon_size(worker.pid))]
    reading = WorkersReading(len(sizes), max(sizes, default=0))
    if exactly:
        resident, share = _anon_and_share(rank.pid)
        family = share + sum(_anon_and_share(worker.pid)[1] for worker in workers)
        reading.own = max(family - resident, 0) if resident else None
    return WorkersMeasured(rank, reading)


def _anon_and_share(pid: int) -> tuple[int, int]:
    """The second figure divides each page among the processes that map it."""
    rollup = proc.read_file(f"/proc/{pid}/smaps_rollup") or b""
    return proc.kibibytes(rollup, b"Anonymous"), proc.kibibytes(rollup, b"Pss_Anon")
