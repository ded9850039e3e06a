"""Finds who holds memory besides a job: other processes, and files in tmpfs. Can block."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from itertools import islice

from rankwatch.model.masking import mask_text
from rankwatch.model.memory import Census, Neighbour, Tmpfs, is_within
from rankwatch.sources import proc
from rankwatch.sources.cgroups import MemoryHierarchy
from rankwatch.sources.job_files import open_folder, own_rights

WORTH_NAMING = 4 << 20
MAX_NEIGHBOURS = 16
MAX_MOUNTS = 64
MAX_ENTRIES = 2000
MAX_DEPTH = 3


def take_census(
    own_pids: list[int], uid: int, limits: list[str], cgroups: MemoryHierarchy | None
) -> Census:
    """Keeps the largest neighbours on the host, and within each cgroup in `limits`."""
    now = time.monotonic_ns()
    others = set(proc.pids()).difference(own_pids)
    sizes = sorted(((proc.anon_size(pid), pid) for pid in others), reverse=True)
    places = dict.fromkeys(["/", *limits], MAX_NEIGHBOURS)
    neighbours = []
    for size, pid in sizes:
        if size < WORTH_NAMING or not any(places.values()):
            break
        path = cgroups and cgroups.path_in(proc.read_file(f"/proc/{pid}/cgroup") or b"")
        cgroup = proc.as_text(path) if path else None
        within = [each for each, free in places.items() if free and is_within(cgroup, each)]
        found = proc.stat(pid) if within else None
        if found and (process := proc.process(found)):
            neighbours.append(Neighbour(process, size, cgroup))
            places.update({each: places[each] - 1 for each in within})
    # Seen through the job's own mounts while any of it lives.
    views = (list(_tmpfs_mounts(pid, uid)) for pid in [*own_pids[:4], os.getpid()])
    return Census(now, neighbours, next(filter(None, views), []))


def _tmpfs_mounts(pid: int, uid: int) -> Iterator[Tmpfs]:
    """As root, since other users' files take memory too. Of those it keeps only the total size."""
    mounts = [each for each in proc.mounts(pid) if each.filesystem == "tmpfs"]
    # Of several mounts of one tmpfs, the one with the shortest path stands for all.
    distinct = {each.device: each for each in sorted(mounts, key=lambda each: -len(each.point))}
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
