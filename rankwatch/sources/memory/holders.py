"""Finds what holds memory besides a job's processes: others, and files in tmpfs. Can block."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from itertools import islice

from rankwatch.model.masking import mask_text
from rankwatch.model.memory import MemoryHolders, Neighbour, Tmpfs, is_within
from rankwatch.model.process import ProcessKey, ProcessMemory
from rankwatch.model.report import LeftFile
from rankwatch.sources import proc
from rankwatch.sources.job_files import open_folder, own_rights, rights_of, rights_of_user
from rankwatch.sources.memory.hierarchy import MemoryHierarchy

WORTH_NAMING = 4 << 20
MAX_NEIGHBOURS = 16
MAX_MOUNTS = 64
MAX_ENTRIES = 2000
MAX_DEPTH = 3

SHARED_MEMORY = "/dev/shm"
_MAX_ENTRIES = 20_000
_MAX_FILES = 64
_BLOCK = 512


def find_holders(
    own_pids: list[int],
    uid: int,
    limits: list[str],
    cgroups: MemoryHierarchy | None,
    listed: dict[ProcessKey, ProcessMemory] | None = None,
) -> MemoryHolders:
    """Keeps the largest neighbours on the host, and within each cgroup in `limits`.

    `listed` has the memory of every large process, if the probes can list that.
    """
    now = time.monotonic_ns()
    keys, own = {key.pid: key for key in listed or ()}, set(own_pids)
    if listed is None:
        sizes = [(proc.anon_size(pid), pid) for pid in proc.pids() if pid not in own]
    else:
        sizes = [(memory.anon, key.pid) for key, memory in listed.items() if key.pid not in own]
    places = dict.fromkeys(["/", *limits], MAX_NEIGHBOURS)
    neighbours = []
    for size, pid in sorted(sizes, reverse=True):
        if size < WORTH_NAMING or not any(places.values()):
            break
        path = cgroups and cgroups.path_in(proc.read_file(f"/proc/{pid}/cgroup") or b"")
        cgroup = proc.as_text(path) if path else None
        within = [group for group, free in places.items() if free and is_within(cgroup, group)]
        if within and (process := proc.describe(keys.get(pid) or _key_of(pid))):
            neighbours.append(Neighbour(process, size, cgroup))
            places.update({group: places[group] - 1 for group in within})
    # Seen through the job's own mounts while any of it lives.
    views = (list(_tmpfs_mounts(pid, uid)) for pid in [*own_pids[:4], os.getpid()])
    return MemoryHolders(now, neighbours, next(filter(None, views), []))


def _key_of(pid: int) -> ProcessKey:
    """Without a start time if it has been too close to an OOM kill whenever it was met."""
    found = proc.stat(pid)
    return found.key if found else ProcessKey(pid, 0)


def _tmpfs_mounts(pid: int, uid: int) -> Iterator[Tmpfs]:
    """Lists tmpfs mounts as root. Of other users' files it keeps only the total size."""
    mounts = [mount for mount in proc.mounts(pid) if mount.filesystem == "tmpfs"]
    # Of several mounts of one tmpfs, the one with the shortest path stands for all.
    distinct = {mount.device: mount for mount in sorted(mounts, key=lambda each: -len(each.point))}
    for mount in islice(distinct.values(), MAX_MOUNTS):
        with contextlib.suppress(OSError), open_folder(pid, mount.point, own_rights()) as folder:
            if os.fstat(folder).st_dev != mount.device:  # the path now leads elsewhere
                continue
            space = os.fstatvfs(folder)
            used = (space.f_blocks - space.f_bfree) * space.f_frsize
            if used >= WORTH_NAMING:
                files = list(islice(_files(folder, mount.device, uid, MAX_DEPTH), MAX_ENTRIES))
                in_files = used if len(files) == MAX_ENTRIES else sum(size for size, _ in files)
                size, name = max(((size, name) for size, name in files if name), default=(0, ""))
                path = mask_text(proc.as_text(os.path.join(mount.point, name))) if size else None
                yield Tmpfs(mask_text(proc.as_text(mount.point)), used, in_files, path, size)


def _files(folder: int, device: int, uid: int, depth: int) -> Iterator[tuple[int, str]]:
    """Sizes and names. What is not the user's own has no name; no link is followed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            if status.st_dev != device:
                continue
            own = status.st_uid == uid
            if depth > 1 and stat.S_ISDIR(status.st_mode):
                with _folder(entry.name, folder) as inner:
                    for size, name in _files(inner, device, uid, depth - 1):
                        yield size, f"{entry.name}/{name}" if own and name else ""
            yield status.st_blocks * 512, entry.name if own else ""


@contextlib.contextmanager
def _folder(name: str, parent: int) -> Iterator[int]:
    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def shared_memory_device(pid: int) -> int | None:
    try:
        with open_folder(pid, SHARED_MEMORY, rights_of(pid) or own_rights()) as folder:
            return os.fstat(folder).st_dev
    except OSError:
        return None


def files_made(uid: int, since: int, device: int, neighbours: list[int]) -> list[LeftFile]:
    """The largest. A container's /dev/shm is reached through `neighbours`, if it is still there."""
    pid = _way_to(device, neighbours)
    if pid is None:
        return []
    files, rights = [], rights_of_user(uid, neighbours)
    try:
        with open_folder(pid, SHARED_MEMORY, rights) as folder, os.scandir(folder) as entries:
            for entry in islice(entries, _MAX_ENTRIES):
                if size := _size_if_made(entry, uid, since):
                    path = mask_text(f"{SHARED_MEMORY}/{proc.as_text(entry.name)}")
                    files.append(LeftFile(path, size))
    except OSError:
        pass
    return sorted(files, key=lambda each: -each.size)[:_MAX_FILES]


def is_full(device: int, neighbours: list[int]) -> bool:
    pid = _way_to(device, neighbours)
    if pid is None:
        return False
    try:
        with open_folder(pid, SHARED_MEMORY, rights_of(pid) or own_rights()) as folder:
            status = os.fstatvfs(folder)
    except OSError:
        return False
    return status.f_bavail * 100 < status.f_blocks


def _way_to(device: int, neighbours: list[int]) -> int | None:
    pids = (os.getpid(), *neighbours)
    return next((pid for pid in pids if shared_memory_device(pid) == device), None)


def _size_if_made(entry: os.DirEntry[str], uid: int, since: int) -> int | None:
    try:
        status = entry.stat(follow_symlinks=False)
    except OSError:
        return None
    # tmpfs has no birth time before Linux 5.18, but a file older than the job was last read before.
    made = min(status.st_ctime_ns, status.st_mtime_ns, status.st_atime_ns) >= since
    if not stat.S_ISREG(status.st_mode) or status.st_uid != uid or not made:
        return None
    return status.st_blocks * _BLOCK or status.st_size
