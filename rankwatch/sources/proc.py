"""Reads /proc. A process can vanish at any moment, so readers return None when it has.

Every read that holds a process's memory is here, and asks the guard first. While that declines,
a process keeps its identity and an estimated size, and the rest reads as if it were denied.
"""

import contextlib
import errno
import functools
import os
import pwd
import re
import select
import time
from typing import BinaryIO, Generic, NamedTuple, TypeVar

from rankwatch import linux
from rankwatch.model.clusters import container_in
from rankwatch.model.masking import mask_command, mask_text
from rankwatch.model.process import CLOCK_TICK, Process, ProcessKey, ProcessMemory, SignalSender
from rankwatch.model.text import decode
from rankwatch.sources import kernel_files
from rankwatch.sources.kernel_files import MAX_MOUNT_TABLE as MAX_MOUNT_TABLE
from rankwatch.sources.kernel_files import Mount as Mount
from rankwatch.sources.kernel_files import as_text as as_text
from rankwatch.sources.kernel_files import field as field
from rankwatch.sources.kernel_files import host_memory as host_memory
from rankwatch.sources.kernel_files import kibibytes as kibibytes
from rankwatch.sources.kernel_files import mounts as mounts
from rankwatch.sources.kernel_files import pids as pids
from rankwatch.sources.memory import oom_scores
from rankwatch.sources.memory.guard import GUARD

T = TypeVar("T")

MAX_COMMAND = 4095
_MAX_THREADS = 1024
MAX_ENVIRONMENT = 4 << 20
MAX_ANCESTORS = 10
MAX_VARIABLE = 127
CAP_NET_ADMIN = 12
PAGE = os.sysconf("SC_PAGE_SIZE")
_FORKED_WITHOUT_EXEC = 0x40
# The files for which the kernel takes a reference to the address space.
HOLDS_MEMORY = re.compile(
    r"/proc/(?:\d+/task/)?(\d+)/"
    r"(stat|statm|status|cmdline|environ|auxv|mem|maps|numa_maps|smaps|smaps_rollup|pagemap)$"
)
# It ends as a layout does in the middle of an exec, after which a process is looked at again.
_UNREAD_LAYOUT = b"unread 0"
_FEWEST_TO_PRUNE = 256


class Stat(NamedTuple):
    key: ProcessKey
    parent: int
    comm: str
    exited: bool
    exit_status: int
    layout: bytes  # where its arguments and environment lie; exec changes that
    start_stack: int
    flags: int
    state: bytes = b""  # of its main thread
    cpu: int = 0
    children_cpu: int = 0  # of those that it has waited for
    rss: int = 0

    @property
    def is_current(self) -> bool:
        """False if the guard declined, and this is an earlier reading."""
        return self.layout != _UNREAD_LAYOUT

    @property
    def only_forked(self) -> bool:
        return bool(self.flags & _FORKED_WITHOUT_EXEC)


class _LastRead(Generic[T]):
    """What was last read of each pid that still exists."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}
        self._prune_at = _FEWEST_TO_PRUNE

    def get(self, pid: int) -> T | None:
        return self._values.get(pid)

    def note(self, pid: int, value: T) -> T:
        self._values[pid] = value
        if len(self._values) > self._prune_at:
            for gone in set(self._values).difference(pids()):
                self._values.pop(gone, None)
            self._prune_at = max(2 * len(self._values), _FEWEST_TO_PRUNE)
        return value


_stats: _LastRead[Stat] = _LastRead()
_memories: _LastRead[ProcessMemory] = _LastRead()


def _check(path: str) -> None:
    if (held := HOLDS_MEMORY.match(path)) and not GUARD.allows(int(held[1])):
        raise OSError(errno.EAGAIN, "the process is too close to an OOM kill", path)


def read_file(path: str, limit: int = 1 << 14) -> bytes | None:
    """Returns what one read gives. None if that fails, or if the guard declines."""
    try:
        _check(path)
    except OSError:
        return None
    return kernel_files.read_file(path, limit)


def read_whole(path: str, limit: int) -> bytes:
    """Returns a long file, asking the guard for each piece. Raises OSError. Can block."""
    content = bytearray()
    with open_file(path) as file:
        while len(content) < limit and (piece := file.read(min(limit - len(content), 1 << 16))):
            content += piece
            _check(path)
    return bytes(content)


def open_file(path: str) -> BinaryIO:
    """Opens a file for `read_at`. Raises OSError, also if the guard declines."""
    _check(path)
    return open(path, "rb", buffering=0)


def read_at(pid: int, descriptor: int, size: int, offset: int) -> bytes:
    """Reads from the process's open `mem` or `pagemap`. Raises OSError. Can block."""
    if not GUARD.allows(pid):
        raise OSError(errno.EAGAIN, "the process is too close to an OOM kill")
    return os.pread(descriptor, size, offset)


def threads(pid: int) -> list[int]:
    """Returns the ids of its first threads; none if it has gone."""
    try:
        return [int(each) for each in os.listdir(f"/proc/{pid}/task")[:_MAX_THREADS]]
    except OSError:
        return []


def stat(pid: int) -> Stat | None:
    """While the guard declines, returns the last reading, or None if there was none."""
    if not GUARD.allows(pid):
        last = _stats.get(pid)
        return last._replace(layout=_UNREAD_LAYOUT, exited=False) if last else None
    head, _, tail = (kernel_files.read_file(f"/proc/{pid}/stat") or b"").rpartition(b") ")
    fields = tail.split()
    if len(fields) < 50:
        return None
    found = Stat(
        key=ProcessKey(pid, int(fields[19])),
        parent=int(fields[1]),
        comm=decode(head.partition(b"(")[2]),
        # A main thread that has ended reads as a zombie while the others run on.
        exited=fields[0] in (b"Z", b"X") and int(fields[17]) <= 1,
        exit_status=int(fields[49]),
        layout=b" ".join(fields[45:49]),
        start_stack=int(fields[25]),
        flags=int(fields[6]),
        state=fields[0],
        cpu=(int(fields[11]) + int(fields[12])) * CLOCK_TICK,
        children_cpu=(int(fields[13]) + int(fields[14])) * CLOCK_TICK,
        rss=int(fields[21]) * PAGE,
    )
    return _stats.note(pid, found)


def is_alive(key: ProcessKey, or_zombie: bool = False) -> bool:
    found = stat(key.pid)
    if found and found.is_current:
        return found.key == key and (or_zombie or not found.exited)
    # Only `stat` has the start time, so the pid is taken to be its own unless a later one had it.
    if found and found.key.start > key.start:
        return False
    try:
        with _pidfd(key.pid) as pidfd:
            exits = select.poll()
            exits.register(pidfd, select.POLLIN)
            return or_zombie or not exits.poll(0)
    except OSError as error:  # before Linux 5.3, or forbidden
        return error.errno in (errno.ENOSYS, errno.EPERM, errno.EMFILE) and _exists(key.pid)


def _exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _pidfd(pid: int) -> BinaryIO:
    return open(linux.pidfd_open(pid), "rb", buffering=0)


def process(found: Stat) -> Process | None:
    return describe(found.key, found.comm)


def describe(key: ProcessKey, comm: str | None = None) -> Process | None:
    pid = key.pid
    if comm is None:
        comm = decode(read_file(f"/proc/{pid}/comm") or b"").removesuffix("\n")
    status = read_file(f"/proc/{pid}/status") or _status_from_outside(pid)
    if not status:
        return None
    namespace_pids = field(status, b"NSpid")
    return Process(
        key=key,
        uid=int(field(status, b"Uid")[0]),
        comm=comm,
        program=os.path.basename(executable(pid) or "") or comm,
        ns_pid=int(namespace_pids[-1]) if namespace_pids else pid,
        pid_namespace=pid_namespace(pid),
        is_setid=any(len({*field(status, name)[:2]}) > 1 for name in (b"Uid", b"Gid")),
        container=container_in(decode(read_file(f"/proc/{pid}/cgroup") or b"")),
    )


def _status_from_outside(pid: int) -> bytes | None:
    """Returns the lines Uid and NSpid of a status that may not be read."""
    try:
        # The folder is its effective user's. The files in it are root's if it is setuid.
        owners = tuple(os.stat(f"/proc/{pid}/{name}").st_uid for name in ("", "status"))
    except OSError:
        return None
    lines = b"\nUid: %d %d\n" % owners
    with contextlib.suppress(OSError), _pidfd(pid) as pidfd:
        lines += read_file(f"/proc/self/fdinfo/{pidfd.fileno()}") or b""
    return lines


def ancestors(found: Stat) -> list[Process]:
    chain: list[Process] = []
    while len(chain) < MAX_ANCESTORS:
        parent = stat(found.parent)
        # A parent that started later holds a reused pid.
        described = process(parent) if parent and parent.key.start <= found.key.start else None
        if not parent or not described:
            break
        chain.append(described)
        found = parent
    return chain


def descends_from(found: Stat | None, top: ProcessKey) -> bool:
    while found and found.key != top:
        found = stat(found.parent)
    return found is not None


def sender(pid: int) -> SignalSender | None:
    """Describes a signal's sender. Can block while the process holds its memory lock."""
    found = stat(pid)
    described = process(found) if found else None
    if not found or not described:
        return None
    exe = executable(pid)
    return SignalSender(described, exe and mask_text(exe), command(pid), ancestors=ancestors(found))


def executable(pid: int) -> str | None:
    try:
        return decode(os.readlink(b"/proc/%d/exe" % pid)).removesuffix(" (deleted)")
    except OSError:
        return None


def pid_namespace(pid: int | str) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except OSError:
        return None


def command(pid: int) -> list[str]:
    """Returns the command line. Can block while the process holds its memory lock."""
    return parse_command(read_file(f"/proc/{pid}/cmdline", MAX_COMMAND) or b"")


def parse_command(raw: bytes) -> list[str]:
    return list(_masked_arguments(raw.rstrip(b"\0")))


@functools.lru_cache(maxsize=2)  # the ranks of a job come in a row, with the same command
def _masked_arguments(raw: bytes) -> list[str]:
    return mask_command(decode(raw).split("\0")) if raw else []


def variables(pid: int, names: frozenset[str]) -> dict[str, str]:
    """Returns those environment variables. Can block while the process holds its memory lock."""
    try:
        return parse_variables(read_whole(f"/proc/{pid}/environ", MAX_ENVIRONMENT), names)
    except OSError:
        return {}


def parse_variables(raw: bytes, names: frozenset[str]) -> dict[str, str]:
    kept: dict[str, str] = {}
    for entry in raw.split(b"\0"):
        name, _, value = decode(entry[:MAX_VARIABLE]).partition("=")
        if name in names:
            kept.setdefault(name, mask_text(value))
    return kept


def memory(pid: int) -> ProcessMemory | None:
    """While the guard declines, returns the last reading, corrected by the OOM score."""
    if not GUARD.allows(pid):
        return oom_scores.estimate(pid, _memories.get(pid))
    status = kernel_files.read_file(f"/proc/{pid}/status")
    if not status or b"\nRssAnon:" not in status:
        return None
    names = (b"RssAnon", b"RssFile", b"RssShmem", b"VmSwap", b"VmHWM")
    anon, file, shmem, swap, peak = (kibibytes(status, name) for name in names)
    pinned = max(kibibytes(status, b"VmLck"), kibibytes(status, b"VmPin"))
    found = ProcessMemory(time.monotonic_ns(), anon, file, shmem, swap, peak, pinned)
    return _memories.note(pid, found)


def anon_size(pid: int) -> int:
    found = memory(pid)
    return found.anon if found else 0


def node_oom_kills() -> int | None:
    count = field(read_file("/proc/vmstat") or b"", b"oom_kill", b" ")
    return int(count[0]) if count else None


def has_capability(number: int) -> bool:
    effective = field(read_file("/proc/self/status") or b"", b"CapEff")
    return bool(effective and int(effective[0], 16) >> number & 1)


def may_read_memory(pid: int) -> bool:
    """Whether this process may read that one's memory, which takes the same right as ptrace."""
    try:
        open_file(f"/proc/{pid}/mem").close()
    except OSError:
        return False
    return True


def kernel_setting(name: str) -> str:
    return decode(read_file(f"/proc/sys/{name.replace('.', '/')}") or b"").strip()


def kernel_symbol(name: str) -> int | None:
    """Finds a kernel symbol. Slow, since the kernel formats every symbol before it."""
    ending = f" {name}\n".encode()
    try:
        with open("/proc/kallsyms", "rb") as symbols:
            text = b""
            while chunk := symbols.read(1 << 16):
                text = text[-128:] + chunk
                if (end := text.find(ending)) >= 0:
                    return int(text[:end].split()[-2], 16) or None
    except OSError:
        pass
    return None


def boot_id() -> str:
    return kernel_setting("kernel.random.boot_id")


def user_name(uid: int) -> str:
    """Returns the user's name. Can block on a directory service."""
    try:
        return as_text(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)
