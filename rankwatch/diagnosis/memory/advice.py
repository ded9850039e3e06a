"""What to change, from the way in which memory ran out."""

import os

from rankwatch.diagnosis.memory.frameworks import frameworks_of, is_sharded, setting_for
from rankwatch.diagnosis.memory.patterns import MemoryPattern
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.report import Growth
from rankwatch.model.text import container_of, duration, printable, size, unit_of

_PINNED_MATTERS = 0.2  # of the limit
_USE_LESS = msg(
    "Lower the job's use of RAM, with fewer data workers or a smaller dataset in memory."
)


def advise(usage: MemoryPattern) -> list[str]:
    frameworks = frameworks_of(usage.job)
    advice: list[str] = [join(_for_pattern(usage, frameworks))]
    if usage.limit and (pinned := usage.held_by("pinned")) >= _PINNED_MATTERS * usage.limit:
        fact = msg("{size} was pinned memory.", size=size(pinned))
        advice.append(join([fact, setting_for("pinned", frameworks)]))
    if usage.pattern in ("replicas", "spike", "steady", "start_up"):
        advice += _fewer_ranks(usage, frameworks)
    if usage.pattern in ("replicas", "spike", "steady", "start_up", None):
        advice += _more_memory(usage)
    return advice


def _for_pattern(usage: MemoryPattern, frameworks: set[str]) -> list[str]:
    """Return the sentences of one piece of advice: what took the memory, and what to do."""
    growth, own = usage.growth, usage.own
    largest = usage.holders[0] if usage.holders else None
    fewer_workers = setting_for("fewer_workers", frameworks)
    match usage.pattern:
        case "neighbour":
            return _neighbour(usage)
        case "launcher":
            return [
                msg(
                    "The launcher itself held {size}. Check what it loads or keeps before it "
                    "starts the ranks.",
                    size=size(usage.held_by("launcher")),
                )
            ]
        case "tmpfs":
            files = next(each for each in usage.holders if each.kind == "tmpfs")
            return [
                msg(
                    "Delete {files} ({size}), or move that data to a disk. Files in a tmpfs take "
                    "RAM, even when no process uses them.",
                    files=printable(files.name),
                    size=size(files.size),
                )
            ]
        case "shared_memory":
            return [
                msg(
                    "{size} was shared memory: batches from data workers, pinned buffers, or "
                    "files in /dev/shm. Check df /dev/shm.",
                    size=size(usage.held_by("shmem")),
                ),
                fewer_workers,
            ]
        case "copy_on_write":
            return [
                msg(
                    "The workers had copied {size} of their rank's memory (copy-on-write): even "
                    "reading a Python object changes its reference count. Keep the dataset in a "
                    "numpy array or an Arrow table, not in lists or dicts.",
                    size=size(usage.held_by("workers")),
                ),
                fewer_workers,
            ]
        case "workers":
            return [
                msg(
                    "The workers held {size} of their own: check what the dataset caches.",
                    size=size(usage.held_by("workers")),
                ),
                fewer_workers,
            ]
        case "replicas" if own:
            weights = msg("the weights")
            if usage.loading:
                weights = msg("the weights ({file})", file=_name(usage.loading.path))
            return [
                msg(
                    "Each of the {count} ranks was loading its own copy of {weights}, {size} so "
                    "far.",
                    count=len(usage.ranks),
                    weights=weights,
                    size=size(own.size),
                ),
                setting_for("loading", frameworks),
            ]
        case "spike" if growth:
            return _spike(usage, growth, frameworks)
        case "leak" if growth:
            return _leak(usage, growth, frameworks)
        case "start_up" if growth:
            took = msg(
                "The job was still starting, and took {size} in {duration}",
                size=size(growth.size),
                duration=duration(growth.seconds),
            )
            return [
                msg(
                    "{memory_grew} while reading {file}.",
                    memory_grew=took,
                    file=_name(usage.loading.path),
                )
                if usage.loading
                else msg("{clause}.", clause=took),
                setting_for("loading", frameworks)
                if usage.loading or usage.phase == "loading"
                else msg("Check what the script loads before its first step."),
            ]
        case "steady" if largest:
            return [msg("Memory use was stable, but too close to the limit."), _USE_LESS]
    if largest and usage.limit and (held := usage.held_by("rank", "workers")) < usage.limit / 2:
        return [
            msg(
                "The job's ranks were seen to hold only {size}. Check what else takes memory "
                "there: a short-lived process, huge pages, or a driver (see /proc/meminfo).",
                size=size(held),
            )
        ]
    return [_USE_LESS]


def _neighbour(usage: MemoryPattern) -> list[str]:
    job, others = size(usage.held_by("rank", "workers")), usage.held_by("process")
    top = next((each for each in usage.holders if each.kind == "process" and each.pid), None)
    if top and top.size >= others / 2:
        return [
            msg(
                "The job held only {job_size}, while {name} (pid {pid}, user {user}) held {size}.",
                job_size=job,
                name=printable(top.name),
                pid=top.pid,
                user=printable(str(top.user)),
                size=size(top.size),
            ),
            msg("Stop that process, limit its memory, or run the job elsewhere."),
        ]
    return [
        msg(
            "The job held only {job_size}, while other processes held {size}.",
            job_size=job,
            size=size(others),
        ),
        msg("Stop those processes, limit their memory, or run the job elsewhere."),
    ]


def _spike(usage: MemoryPattern, growth: Growth, frameworks: set[str]) -> list[str]:
    rise = {
        "memory": _whose(usage),
        "size": size(growth.size),
        "duration": duration(growth.seconds),
    }
    if flat := growth.flat_seconds:
        rose = msg(
            "{memory} was flat for {flat}, then rose {size} in {duration}",
            flat=duration(flat),
            **rise,
        )
    else:
        rose = msg("{memory} rose {size} in {duration}", **rise)
    if usage.saving:
        fact = msg(
            "{memory_grew} while saving {file}.", memory_grew=rose, file=_name(usage.saving.path)
        )
        return [fact, setting_for("saving", frameworks)]
    by_phase = {
        "saving": msg("{memory_grew} while saving.", memory_grew=rose),
        "evaluating": msg("{memory_grew} while evaluating.", memory_grew=rose),
        "loading": msg("{memory_grew} while loading.", memory_grew=rose),
    }
    if usage.phase in by_phase:
        return [by_phase[usage.phase], setting_for(usage.phase, frameworks)]
    situation = "known_place" if usage.phase else "new_phase"
    return [msg("{clause}.", clause=rose), setting_for(situation, frameworks)]


def _leak(usage: MemoryPattern, growth: Growth, frameworks: set[str]) -> list[str]:
    memory, rate = _whose(usage), size(growth.size / growth.seconds * 60)
    # A slow evaluation after a short training shows no level stretch.
    if usage.phase == "evaluating":
        return [
            msg(
                "{memory} grew by {size} a minute, and ran out while evaluating.",
                memory=memory,
                size=rate,
            ),
            setting_for("evaluating", frameworks),
            msg(
                "If memory grew in training too, look for a memory leak: data kept from every step."
            ),
        ]
    return [
        msg("{memory} grew steadily, by {size} a minute.", memory=memory, size=rate),
        msg("More memory only delays the kill.")
        if usage.phase or not usage.is_early
        else msg("Unless the job was still loading, more memory only delays the kill."),
        msg(
            "Look for a memory leak: a list that keeps every step's loss or outputs (store "
            "loss.item()), or a cache in the dataset."
        ),
    ]


def _whose(usage: MemoryPattern) -> str:
    if usage.own and usage.own.member.seat != usage.victim.seat:
        return msg("The memory of rank {rank}", rank=usage.own.rank)
    return msg("Memory")


def _fewer_ranks(usage: MemoryPattern, frameworks: set[str]) -> list[str]:
    if not usage.limit or not usage.ranks_are_alike or usage.saving or usage.phase == "saving":
        return []
    if is_sharded(frameworks):
        return [msg("Do not run fewer ranks: the model is sharded, so each would hold more.")]
    largest = max(each.size for each in usage.ranks)
    room = usage.limit - usage.held_by("launcher", "process", "tmpfs", "shmem")
    fitting = min(room // max(largest, 1), len(usage.ranks) - 1)
    if fitting < 1:
        return []
    if usage.pattern == "steady":
        return [
            plural(
                fitting,
                "If each rank is a full replica (DDP), run fewer: {count} rank of this size would "
                "fit.",
                "If each rank is a full replica (DDP), run fewer: {count} ranks of this size "
                "would fit.",
            )
        ]
    return [
        plural(
            fitting,
            "If each rank is a full replica (DDP), run fewer: {count} rank of this size would "
            "fit, but they were still growing.",
            "If each rank is a full replica (DDP), run fewer: {count} ranks of this size would "
            "fit, but they were still growing.",
        )
    ]


def _more_memory(usage: MemoryPattern) -> list[str]:
    cgroup = usage.shortage.cgroup
    if not cgroup:
        return []
    if usage.job.pod and container_of(cgroup):
        return [msg("To get more memory, raise resources.limits.memory of the container.")]
    if cgroup == "/" or container_of(cgroup):
        return [msg("To get more memory, raise the container's limit (Docker: --memory).")]
    if "slurmstepd" in cgroup or "/slurm" in cgroup:
        return [msg("To get more memory, raise Slurm's --mem.")]
    name = os.path.basename(cgroup)
    if name == unit_of(cgroup) or name.endswith(".slice"):
        return [msg("To get more memory, raise MemoryMax= of {unit}.", unit=printable(name))]
    return [
        msg("To get more memory, raise the limit of the cgroup {path}.", path=printable(cgroup))
    ]


def _name(path: str) -> str:
    return printable(os.path.basename(path))
