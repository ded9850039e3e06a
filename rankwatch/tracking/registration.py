"""Ranks that their launcher names. Its word replaces whatever they had been taken for."""

from rankwatch.model.errors import BadRequest, NotFound
from rankwatch.model.events import Executed
from rankwatch.model.evidence import JobEvidence, Member, RankValues
from rankwatch.model.lookup import REGISTERED
from rankwatch.model.messages import msg
from rankwatch.model.process import Process
from rankwatch.model.requests import RegisterRank
from rankwatch.tracking.clusters import note_slurm_variables
from rankwatch.tracking.job_detection import attempt_for, completes
from rankwatch.tracking.launchers import frameworks, rank_values, supervises
from rankwatch.tracking.registry import Registry
from rankwatch.tracking.requests import Adopt, Describe
from rankwatch.tracking.roles import Roles

MAX_RANKS = 1024  # of one attempt, on this node
MAX_JOBS_OF_A_USER = 256


def register_rank(
    registry: Registry, roles: Roles, launcher: Process, tree: list[Executed], asked: RegisterRank
) -> JobEvidence:
    """Register `tree[0]` as a rank, with its descendants. A refused request changes nothing."""
    event, key = tree[0], tree[0].process.key
    values = RankValues(
        REGISTERED, asked.rank, asked.world_size, asked.local_rank, asked.attempt or 0, asked.name
    )
    job = _job_of(registry, launcher, asked.name)
    known = registry.in_slot(key) or registry.as_candidate(key)
    slot = known[1].seat if known else None
    if job and key in job.members and slot and (slot.first, slot.values) == (key, values):
        return job  # said again, as after a reply that was lost
    _check_process(registry, event, asked.pid)
    if job:
        _check_room(job, values)
    else:
        job = _create_job(registry, roles, launcher, event.process)
    # A launcher that counts attempts may start another at any time.
    job.launcher_owns_job |= asked.attempt is not None

    rank, outer = Member(event.process, "rank", None, event.command), rank_values(event)
    history = []
    if known:
        old, rank = known
        job.frameworks = sorted({*job.frameworks, *old.frameworks})
        history = old.record_of(rank).history if rank.role == "rank" else []
    rank.parent = event.ancestors[0].key if event.ancestors else None
    descendants = _free_descendants(registry, roles, tree)
    roles.slots.withdraw(key)
    roles.slots.assign(event, rank, values, outer, late=True, job=job)
    job.seats[key].history = history
    job.frameworks = sorted(frameworks(event.variables).union(job.frameworks))
    note_slurm_variables(job, event.variables)
    for descendant in descendants:
        roles.executed(descendant)
    registry.requests += [Adopt(key), Describe(key)]
    return job


def _job_of(registry: Registry, launcher: Process, name: str | None) -> JobEvidence | None:
    for job, member in registry.memberships(launcher.key):
        if job.launcher == REGISTERED and member.role == "launcher" and not job.ended:
            names = (rank.seat.values.rendezvous for rank in job.current_ranks if rank.seat)
            if name in names:
                return job
    return None


def _create_job(registry: Registry, roles: Roles, launcher: Process, rank: Process) -> JobEvidence:
    own = [job for job in registry.jobs.values() if job.uid == rank.uid and not job.ended]
    if sum(job.launcher == REGISTERED for job in own) >= MAX_JOBS_OF_A_USER:
        raise BadRequest(
            msg("you already have {count} registered jobs running", count=MAX_JOBS_OF_A_USER)
        )
    job = registry.create_job(REGISTERED, rank, rank.uid)
    job.launcher_candidates = [launcher.key]
    roles.slots.grouping.set_launcher(job, launcher)
    return job


def _check_process(registry: Registry, event: Executed, pid: int) -> None:
    key = event.process.key
    if key in registry.commands:
        raise BadRequest(msg("pid {pid} is the command of a `rankwatch run`", pid=pid))
    for job, member in registry.memberships(key):
        if not member.alive:
            raise NotFound(msg("pid {pid} has already exited", pid=pid))
        if _is_spoken_for(job, member):
            seat = member.seat
            role = msg("rank {rank}", rank=seat.values.rank) if seat else msg("the launcher")
            raise BadRequest(
                msg(
                    "pid {pid} is already {role} of job {job} ({launcher})",
                    pid=pid,
                    role=role,
                    job=job.id,
                    launcher=job.launcher,
                )
            )


def _is_spoken_for(job: JobEvidence, member: Member) -> bool:
    return member.role != "worker" and (job.launcher == REGISTERED or supervises(job.launcher))


def _check_room(job: JobEvidence, values: RankValues) -> None:
    ranks = [(rank, rank.seat.values) for rank in job.current_ranks if rank.seat]
    counted = ranks[0][1]
    if values.restarts < counted.restarts:
        raise BadRequest(
            msg("job {job} is already at attempt {attempt}", job=job.id, attempt=counted.restarts)
        )
    if attempt_for(job, values) == job.attempt and len(ranks) >= MAX_RANKS:
        raise BadRequest(
            msg("job {job} already has {count} ranks on this node", job=job.id, count=MAX_RANKS)
        )
    if completes(job, values) or values.restarts > counted.restarts:
        return
    # Otherwise it would begin the next attempt, which it may only in place of what has ended.
    for member, other in ranks:
        if member.alive and other.rank == values.rank:
            raise BadRequest(
                msg(
                    "rank {rank} of job {job} is running as pid {pid}; give another attempt or "
                    "name",
                    rank=other.rank,
                    job=job.id,
                    pid=member.process.ns_pid,
                )
            )
    if values.world_size != counted.world_size and not job.ranks_are_dead:
        raise BadRequest(
            msg(
                "job {job} has a world size of {size}; give another attempt or name",
                job=job.id,
                size=counted.world_size,
            )
        )


def _free_descendants(registry: Registry, roles: Roles, tree: list[Executed]) -> list[Executed]:
    """Takes them out of their jobs, and returns them. Trees that are jobs of their own stay."""
    keys, free = {tree[0].process.key}, []
    for descendant in tree[1:]:
        key = descendant.process.key
        stays = key in registry.commands or key == registry.node.watcher
        stays |= any(_is_spoken_for(*pair) for pair in registry.memberships(key))
        if not stays and descendant.ancestors and descendant.ancestors[0].key in keys:
            keys.add(key)
            free.append(descendant)
    for descendant in reversed(free):
        roles.slots.withdraw(descendant.process.key)
        if in_slot := registry.in_slot(descendant.process.key):
            roles.slots.unassign(*in_slot)
    return free
