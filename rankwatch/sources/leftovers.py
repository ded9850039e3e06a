"""Finds the files in /dev/shm that were made while a job ran, and if it is full. Can block."""

import os
import stat
from itertools import islice

from rankwatch.model.masking import mask_text
from rankwatch.model.report import LeftFile
from rankwatch.sources import proc
from rankwatch.sources.job_files import open_folder, own_rights
from rankwatch.sources.rights import rights_of, rights_of_user

SHARED_MEMORY = "/dev/shm"
_MAX_ENTRIES = 20_000
_MAX_FILES = 64
_BLOCK = 512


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
    return next((each for each in pids if shared_memory_device(each) == device), None)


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
