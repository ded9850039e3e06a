"""Whether a rank is doing anything, what it sleeps on, and who holds that lock. Can block."""

import os
import re
import time

from rankwatch import linux
from rankwatch.model.heartbeats import RankState, Wait, WaitKind
from rankwatch.model.masking import mask_path
from rankwatch.model.messages import msg
from rankwatch.model.process import CLOCK_TICK, ProcessKey
from rankwatch.model.text import decode
from rankwatch.sources import proc
from rankwatch.sources.connections import connections_of
from rankwatch.sources.job_files import inode_at, rights_of

_MAX_TABLE = 1 << 20
_KIND = rb"\w+ +\w+ +\w+"

# The numbers on x86-64, and on arm64.
_CALLS = {
    "read": ((0, 17, 19, 45, 47, 295), (63, 67, 65, 207, 212, 69)),
    "write": ((1, 18, 20, 44, 46, 296), (64, 68, 66, 206, 211, 70)),
    "file": ((3, 5, 74, 75, 77, 217), (57, 80, 82, 83, 46, 61)),
    "path": ((257, 262, 332), (56, 79, 291)),
    "file_lock": ((72, 73), (25, 32)),
    "lock": ((202,), (98,)),
    "sleep": ((34, 35, 128, 130, 230), (101, 137, 133, 115)),
    "select": ((23, 270), (72,)),
    "input": ((7, 43, 232, 271, 281, 288, 441), (73, 202, 22, 242, 441)),
    "socket": ((42,), (203,)),
    "child": ((61, 247), (260, 95)),
}
_ARCHITECTURE = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)
CALL_KINDS = {
    number: kind
    for kind, numbers in _CALLS.items()
    for number in (() if _ARCHITECTURE is None else numbers[_ARCHITECTURE])
}
# Where ptrace is denied, only the kernel function that it sleeps in is known.
_SLEEPS_IN: dict[str, WaitKind] = {
    "pipe_write": "full_pipe",
    "pipe_read|wait_for_partner": "pipe",
    "locks_|flock|setlk": "file_lock",
    "futex": "lock",
    "nanosleep": "sleep",
    "do_wait": "child",
}
# For a process whose `stat` may not be read.
_STATES_BY_FUNCTION = {"": b"R", "do_signal_stop": b"T", "get_signal": b"T", "ptrace_stop": b"t"}
_PLAIN: dict[str | None, WaitKind] = {
    "lock": "lock", "sleep": "sleep", "input": "input", "socket": "socket", "child": "child"
}  # fmt: skip
_STREAMS = {0: msg("its stdin"), 1: msg("its stdout"), 2: msg("its stderr")}
_WATCHDOG_THREAD = b"pt_nccl_watchdg\n"
_TICKS_OF_WORK = 4
_MAX_PATH = 1024


def holder_awaited_by(waiter: int) -> int | None:
    """A lock's waiters are listed under its number, with an arrow."""
    table = _table()
    waits = re.search(rb"^(\d+): +-> +%b +%d " % (_KIND, waiter), table, re.M)
    return _pid(waits and re.search(rb"^%b: +%b +(\d+) " % (waits[1], _KIND), table, re.M))


def holder_of(path: str, seen_by: int) -> int | None:
    rights = rights_of(seen_by)
    inode = inode_at(seen_by, path, rights) if rights else None
    if inode is None:
        return None
    # Not by device, which stat and the table give differently on btrfs and overlayfs.
    return _pid(re.search(rb"^\d+: +%b +(\d+) \w+:\w+:%d " % (_KIND, inode), _table(), re.M))


def _table() -> bytes:
    try:
        with open("/proc/locks", "rb") as locks:
            return locks.read(_MAX_TABLE)
    except OSError:
        return b""


def _pid(match: re.Match[bytes] | None) -> int | None:
    return (int(match[1]) or None) if match else None


def look_at(key: ProcessKey, workers: list[ProcessKey]) -> RankState | None:
    if not proc.is_alive(key, or_zombie=True):
        return None
    main, found = f"/proc/{key.pid}/task/{key.pid}", proc.stat(key.pid)
    state = found.state if found and found.is_current else None
    own_cpu, children_cpu = _cpu(key.pid, found)
    others = [f"/proc/{worker.pid}" for worker in workers]
    return RankState(
        time=time.monotonic_ns(),
        main_cpu=main_cpu(key.pid),
        cpu=own_cpu,
        workers_cpu=children_cpu + sum(_family_cpu(worker.pid) for worker in workers),
        io=sum(map(_bytes_moved, [main, *others])),
        all_io=_bytes_moved(f"/proc/{key.pid}"),
        rss=found.rss if found else 0,
        wait=_wait(key.pid, main, state),
        near_limit=not state,
    )


def main_cpu(pid: int) -> int:
    """The CPU time of its main thread. Where the kernel has schedstat, this never blocks."""
    main = f"/proc/{pid}/task/{pid}"
    if scheduled := int((proc.read_file(f"{main}/schedstat") or b"0").split()[0]):
        return scheduled
    ticks = (proc.read_file(f"{main}/stat") or b"").rpartition(b") ")[2].split()[11:13]
    return sum(map(int, ticks)) * CLOCK_TICK if ticks else linux.cpu_time(pid) or 0


def those_at_work(pids: set[int]) -> set[int]:
    """Returns the processes that compute, read or write within a second."""

    def counters(pid: int) -> tuple[int, int]:
        return _family_cpu(pid), _bytes_moved(f"/proc/{pid}")

    before = {pid: counters(pid) for pid in pids}
    time.sleep(bool(pids))
    changes = {
        pid: [now - then for now, then in zip(counters(pid), before[pid], strict=True)]
        for pid in pids
    }
    return {
        pid
        for pid, (cpu, moved) in changes.items()
        if cpu > _TICKS_OF_WORK * CLOCK_TICK or moved > 0
    }


def has_nccl_watchdog(pid: int) -> bool:
    return any(
        proc.read_file(f"/proc/{pid}/task/{thread}/comm") == _WATCHDOG_THREAD
        for thread in proc.threads(pid)
    )


def path_in(pid: int, path: bytes) -> str:
    """Resolves a path as the process means it."""
    return mask_path(os.path.join(_link(f"/proc/{pid}/cwd"), decode(path)))


def _cpu(pid: int, found: proc.Stat | None) -> tuple[int, int]:
    """Returns its own CPU time, and that of the children that it has waited for."""
    own = found.cpu if found and found.is_current else linux.cpu_time(pid) or 0
    return own, found.children_cpu if found else 0


def _family_cpu(pid: int) -> int:
    return sum(_cpu(pid, proc.stat(pid)))


def _bytes_moved(folder: str) -> int:
    return sum(map(int, (proc.read_file(f"{folder}/io") or b"").split()[1:4:2]))


def _wait(pid: int, main: str, state: bytes | None) -> Wait | None:
    function = decode(proc.read_file(f"{main}/wchan") or b"").strip("0")
    state = state or _STATES_BY_FUNCTION.get(function, b"S")
    if state == b"R":
        return None
    if state in b"Tt" or re.search("freezer|refrigerator", function):
        return Wait("stopped", "a debugger" if state == b"t" else None)
    call = (proc.read_file(f"{main}/syscall") or b"").split()
    if call == [b"running"]:
        return None
    wait = None
    if len(call) > 3:
        wait = _in_call(pid, CALL_KINDS.get(int(call[0])), int(call[1], 16), int(call[2], 16))
        if wait and not rights_of(pid):
            wait = Wait(wait.kind)
    by_function = next(
        (kind for sign, kind in _SLEEPS_IN.items() if re.search(sign, function)), None
    )
    if wait and wait.kind == "file" and by_function in ("pipe", "full_pipe"):  # a named pipe
        return wait.replace(kind=by_function)
    if state == b"D" and not (wait and wait.kind in ("file", "file_lock")):
        return Wait("kernel", function or None)
    return wait or Wait(by_function or "other")


def _in_call(pid: int, kind: str | None, first: int, second: int) -> Wait | None:
    if kind in _PLAIN:
        return Wait(_PLAIN[kind])
    if kind == "select":
        return Wait("input" if first else "sleep")
    if kind == "path":
        return Wait("file", _path_at(pid, second))
    if not kind:
        return None
    target = mask_path(_link(f"/proc/{pid}/fd/{first}"))
    if kind == "file_lock":
        return Wait("file_lock", target, holder_awaited_by(pid))
    if target.startswith("socket:") and first not in (1, 2):
        peers = (
            connection.peer
            for connection in connections_of(pid)
            if f"socket:[{connection.inode}]" == target
        )
        return Wait("socket", next(peers, None))
    if target.startswith(("pipe:", "socket:", "anon_inode:", "/dev/pts/", "/dev/tty")):
        if kind == "write":
            return Wait("full_pipe", _STREAMS.get(first))
        return Wait(
            "pipe" if target.startswith("pipe:") and first else "input", _STREAMS.get(first)
        )
    return Wait("file", target or None)


def _link(path: str) -> str:
    try:
        return decode(os.readlink(os.fsencode(path)))
    except OSError:
        return ""


def _path_at(pid: int, address: int) -> str | None:
    try:
        with proc.open_file(f"/proc/{pid}/mem") as memory:
            # It chose the address, and may have executed a setuid program since.
            if not rights_of(pid):
                return None
            path = proc.read_at(pid, memory.fileno(), _MAX_PATH, address)
            return path_in(pid, path.partition(b"\0")[0])
    except (OSError, OverflowError):
        return None
