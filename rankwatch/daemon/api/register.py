"""Answers `register`, believing nothing that the kernel does not confirm."""

from rankwatch.daemon.api.callers import process_meant
from rankwatch.daemon.engine import Engine
from rankwatch.model.errors import BadRequest, NotFound, Unreachable
from rankwatch.model.events import Executed
from rankwatch.model.lookup import Caller
from rankwatch.model.masking import mask_text
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.requests import Registered, RegisterRank
from rankwatch.sources import proc
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.existing_processes import running_trees
from rankwatch.tracking.launchers import KEPT_VARIABLES, RANK_MARKERS

MAX_WORLD_SIZE = 1 << 24
MAX_ATTEMPT = 1 << 30
MAX_NAME = 128
_ONE_TREE = WatchFilter(KEPT_VARIABLES, RANK_MARKERS, whole_node=False)


async def register(engine: Engine, caller: Caller, request: RegisterRank) -> Registered:
    """Make a descendant of the caller a rank of the caller's job."""
    _check_values(request)
    found = await engine.background.read(caller.uid, _look_up, caller, request.pid, engine.top)
    if not found:
        raise Unreachable(f"/proc did not show pid {request.pid} in time")
    launcher, rank, tree = found
    if rank == engine.node.watcher:
        raise BadRequest(f"pid {request.pid} is rankwatch itself")
    await engine.settle()
    # What runs below it as another user, as through sudo, stays in the job that it is in.
    tree = [event for event in tree if event.process.uid == caller.uid]
    tree = [event for event in tree if proc.is_alive(event.process.key)]
    if not tree or tree[0].process.key != rank:
        raise NotFound(f"pid {request.pid} has already exited")
    if _is_in_another_users_job(engine, caller, [event.process.key for event in tree]):
        raise BadRequest(f"pid {request.pid} or a descendant of it is part of another user's job")
    masked = request.replace(name=request.name and mask_text(request.name))
    job, asked = engine.tracker.register(launcher, tree, masked)
    engine.carry_out(asked)
    return Registered(job.id)


def _is_in_another_users_job(engine: Engine, caller: Caller, keys: list[ProcessKey]) -> bool:
    """Whether any is more than a worker there. A worker may leave, as that of root's script."""
    others = [job for job in engine.tracker.jobs.values() if not caller.may_see(job.owner)]
    members = (job.members.get(key) for job in others for key in keys)
    return any(member and member.role != "worker" for member in members)


def _check_values(request: RegisterRank) -> None:
    ranges = [
        ("world_size", request.world_size, 1, MAX_WORLD_SIZE),
        ("rank", request.rank, 0, request.world_size - 1),
        ("local_rank", request.local_rank, 0, request.world_size - 1),
        ("attempt", request.attempt, 0, MAX_ATTEMPT),
    ]
    for field, value, least, most in ranges:
        if value is not None and not least <= value <= most:
            raise BadRequest(f"{field} must be from {least} to {most}, not {value}")
    name = request.name
    if name is not None and not (0 < len(name) <= MAX_NAME and name.isprintable()):
        raise BadRequest(f"name must be 1 to {MAX_NAME} printable characters")


def _look_up(
    caller: Caller, pid: int, top: ProcessKey | None
) -> tuple[Process, ProcessKey, list[Executed]]:
    """Return the launcher, the rank, and the rank's tree. Can block."""
    own = proc.stat(caller.pid)
    launcher = proc.process(own) if own else None
    if not launcher or (top and not proc.descends_from(own, top)):
        raise NotFound("the caller is outside the tree that this daemon watches")
    rank = process_meant(caller, pid)
    found = proc.stat(rank.key.pid) if rank else None
    # One answer for both, so that it tells nothing of other users' processes.
    if not rank or not found or rank.key == launcher.key or not _descends(found, rank, launcher):
        raise NotFound(f"pid {pid} is not a descendant of the caller, or has already been reaped")
    if {rank.uid, launcher.uid} != {caller.uid}:
        raise BadRequest(f"pid {pid} does not run as the caller's user, uid {caller.uid}")
    return launcher, rank.key, running_trees(_ONE_TREE, {rank.key})


def _descends(found: proc.Stat, rank: Process, launcher: Process) -> bool:
    return found.key == rank.key and proc.descends_from(found, launcher.key)
