"""Builds and removes the cgroups below a rank's original cgroup, which is `home` here.

    HOME/                    +memory
      rest/                  everything else that was there
      job-ID.slice/          +memory, which also keeps systemd from turning it off above
        rank-0/  rank-1/

Every call can block and raise OSError.

Processes only ever move within their home, so all that binds the home still binds them. A job's
slice is made first and removed last: it marks the home as changed, also after a crash.
"""

import contextlib
import errno
import os
import select
import time
from collections.abc import Callable, Iterator

from rankwatch import linux
from rankwatch.model.placement import CGROUP_ROOT, JOB_SLICE, REST, job_slice, rank_cgroup

# A process that forks while it is being moved leaves a child behind, which the next round gets.
_ROUNDS = 50
# These ask to be moved elsewhere right after they start. Moving one at the same moment could
# pull it back out of its new limits, so it is given time.
_SELF_MOVERS = frozenset({b"systemd-run", b"cgexec", b"runc", b"crun", b"podman", b"su", b"snap"})
_SELF_MOVING_SECONDS = 2.0


def place(home: str, job: str, rank: int, source: str, belongs: Callable[[int], bool]) -> str:
    """Moves the processes of `source` that belong to the rank, and returns their new cgroup."""
    destination = rank_cgroup(home, job, rank)
    slice_ = f"{home}/{job_slice(job)}"
    _make(slice_, home)
    _make(f"{home}/{REST}", home)
    _drain(home, f"{home}/{REST}", then=lambda: _write(home, "cgroup.subtree_control", "+memory"))
    _write(slice_, "cgroup.subtree_control", "+memory")
    _make(destination, home)
    source = f"{home}/{REST}" if source == home else source
    for _ in range(_ROUNDS):
        if not (family := [pid for pid in _processes(source) if belongs(pid)]):
            break
        for pid in family:
            _move(pid, source, destination)
    return destination


def release(home: str, job: str) -> None:
    """Removes a job's cgroups. With the last job, the home is as it was."""
    slice_, rest = f"{home}/{job_slice(job)}", f"{home}/{REST}"
    with _unless_removed():
        others = set(filter(JOB_SLICE.fullmatch, _children(home))) - {job_slice(job)}
        # The controllers go first: a process stuck in its exit cannot hold that up, and the
        # home can then take new processes again.
        _write(slice_, "cgroup.subtree_control", "-memory")
        if not others:
            _write(home, "cgroup.subtree_control", "-memory")
            with _unless_removed():
                _dissolve(rest, home)
        for rank in _children(slice_):
            with _unless_removed():
                _dissolve(f"{slice_}/{rank}", rest if others else home)
        os.rmdir(CGROUP_ROOT + slice_)


def placed_jobs() -> Iterator[tuple[str, str]]:
    """Each home and job id on the node."""
    for folder, children, _ in os.walk(CGROUP_ROOT):
        if folder.endswith((".scope", ".service")):
            for match in filter(None, map(JOB_SLICE.fullmatch, list(children))):
                children.remove(match[0])
                yield folder.removeprefix(CGROUP_ROOT), match[1]


@contextlib.contextmanager
def _unless_removed() -> Iterator[None]:
    """Ignores a missing cgroup: systemd removes the whole tree when the unit ends, at any time."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise


def _make(cgroup: str, home: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(CGROUP_ROOT + cgroup)
        # A user's manager can remove only what its user owns.
        owner = os.stat(CGROUP_ROOT + home)
        os.chown(CGROUP_ROOT + cgroup, owner.st_uid, owner.st_gid)


def _dissolve(cgroup: str, destination: str) -> None:
    """Cgroups that the job made below it are removed once empty, but never emptied."""
    for folder, _, _ in list(os.walk(CGROUP_ROOT + cgroup, topdown=False))[:-1]:
        os.rmdir(folder)
    _drain(cgroup, destination, then=lambda: os.rmdir(CGROUP_ROOT + cgroup))


def _drain(source: str, destination: str, then: Callable[[], object]) -> None:
    """Empties `source` and calls `then`, which the kernel refuses while it has processes."""
    for attempt in range(_ROUNDS):
        for pid in _processes(source):
            _move(pid, source, destination)
        try:
            then()
            return
        except OSError as error:
            if error.errno != errno.EBUSY or attempt == _ROUNDS - 1:
                raise
        time.sleep(0.002 * attempt)  # an exiting process cannot be moved, only waited for


def _move(pid: int, source: str, destination: str) -> None:
    """The kernel takes a bare pid, so the last step checks that it is still in `source`."""
    with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as opened:
        exited = select.poll()
        if (pidfd := _open_pidfd(pid)) is not None:
            opened.callback(os.close, pidfd)
            exited.register(pidfd, select.POLLIN)
        with open(f"{CGROUP_ROOT}{destination}/cgroup.procs", "wb", buffering=0) as processes:
            while _may_be_moving_itself(pid) and _is_in(pid, source):
                time.sleep(0.02)
            if _is_in(pid, source) and not exited.poll(0):
                processes.write(b"%d" % pid)


def _open_pidfd(pid: int) -> int | None:
    """Returns None on a kernel without them, such as RHEL 8's."""
    try:
        return linux.pidfd_open(pid)
    except OSError as error:
        if error.errno == errno.ENOSYS:
            return None
        # A pid that is being reaped, like a thread's, is refused as leading no process.
        if error.errno in (errno.EINVAL, errno.ENOENT):
            raise ProcessLookupError from None
        raise


def _is_in(pid: int, cgroup: str) -> bool:
    return b"0::%s\n" % os.fsencode(cgroup) in _about(pid, "cgroup").splitlines(keepends=True)


def _may_be_moving_itself(pid: int) -> bool:
    # The name first: reading `stat` holds a process's memory, and a rank can be an OOM victim.
    if _about(pid, "comm").removesuffix(b"\n") not in _SELF_MOVERS:
        return False
    tail = _about(pid, "stat").rpartition(b") ")[2]
    started = int(tail.split()[19]) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started < _SELF_MOVING_SECONDS


def _about(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except FileNotFoundError:
        raise ProcessLookupError from None


def _processes(cgroup: str) -> list[int]:
    with open(f"{CGROUP_ROOT}{cgroup}/cgroup.procs") as file:
        return [pid for line in file if (pid := int(line))]


def _children(cgroup: str) -> list[str]:
    with os.scandir(CGROUP_ROOT + cgroup) as entries:
        return [entry.name for entry in entries if entry.is_dir()]


def _write(cgroup: str, name: str, text: str) -> None:
    with open(f"{CGROUP_ROOT}{cgroup}/{name}", "wb", buffering=0) as file:
        file.write(text.encode())
