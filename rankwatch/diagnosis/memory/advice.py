"""What to change, from the way in which memory ran out."""

import os

from rankwatch.diagnosis.memory.frameworks import frameworks_of, is_sharded, setting_for
from rankwatch.diagnosis.memory.patterns import MemoryPattern
from rankwatch.model.text import container_of, duration, printable, size, unit_of

_PINNED_MATTERS = 0.2  # of the limit


def advise(usage: MemoryPattern) -> list[str]:
    frameworks = frameworks_of(usage.job)
    advice = _for_pattern(usage, frameworks)
    if usage.limit and (pinned := usage.held_by("pinned")) >= _PINNED_MATTERS * usage.limit:
        advice.append(f"{size(pinned)} was pinned: {setting_for('pinned', frameworks)}.")
    if usage.pattern in ("replicas", "spike", "steady", "start_up"):
        advice += _fewer_ranks(usage, frameworks)
    if usage.pattern in ("replicas", "spike", "steady", "start_up", None):
        advice += _more_memory(usage)
    return advice


def _for_pattern(usage: MemoryPattern, frameworks: set[str]) -> list[str]:
    growth, own = usage.growth, usage.own
    largest = usage.holders[0] if usage.holders else None
    another = own and own.member.seat != usage.victim.seat
    memory = f"The memory of rank {own.rank}" if own and another else "Memory"
    match usage.pattern:
        case "neighbour":
            job, others = size(usage.held_by("rank", "workers")), size(usage.held_by("process"))
            top = next(
                (each for each in usage.holders if each.kind == "process" and each.pid), None
            )
            who = f"other processes held {others}"
            if top and top.size >= usage.held_by("process") / 2:
                name = f"{top.name} (pid {top.pid}, user {top.user})"
                who = f"{printable(name)} held {size(top.size)}"
            return [
                f"The job held only {job}, while {who}.",
                "Stop or limit that, or run elsewhere.",
            ]
        case "launcher":
            return [
                f"The launcher itself held {size(usage.held_by('launcher'))}. Look at what it "
                "loads or keeps before it starts the ranks."
            ]
        case "tmpfs":
            files = next(each for each in usage.holders if each.kind == "tmpfs")
            return [
                f"What is in a tmpfs is RAM, even with no process using it: delete "
                f"{printable(files.name)} ({size(files.size)}), or keep that on a disk."
            ]
        case "shared_memory":
            return [
                f"{size(usage.held_by('shmem'))} was shared memory: batches on their way from data "
                f"workers, pinned buffers, or files in /dev/shm. Check df /dev/shm, and "
                f"{setting_for('fewer_workers', frameworks)}."
            ]
        case "copy_on_write":
            return [
                f"The workers had copied {size(usage.held_by('workers'))} of their rank's memory: "
                "reading a Python object writes its reference count, which unshares its page. Keep "
                "the dataset in a numpy array or an Arrow table, not in lists or dicts, or "
                f"{setting_for('fewer_workers', frameworks)}."
            ]
        case "workers":
            return [
                f"The workers held {size(usage.held_by('workers'))} of their own: check what the "
                f"dataset caches, or {setting_for('fewer_workers', frameworks)}."
            ]
        case "replicas" if own:
            shard = f" ({_name(usage.loading.path)})" if usage.loading else ""
            return [
                f"Each of the {len(usage.ranks)} ranks was loading its own copy of the weights"
                f"{shard}, {size(own.size)} so far.",
                setting_for("loading", frameworks),
            ]
        case "spike" if growth:
            flat = (
                f" was flat for {duration(growth.flat_seconds)}, then"
                if growth.flat_seconds
                else ""
            )
            spike = f"{memory}{flat} rose {size(growth.size)} in {duration(growth.seconds)}"
            if usage.saving or usage.phase == "saving":
                file = f" {_name(usage.saving.path)}" if usage.saving else ""
                return [f"{spike} while saving{file}.", setting_for("saving", frameworks)]
            if usage.phase in ("evaluating", "loading"):
                return [f"{spike} while {usage.phase}.", setting_for(usage.phase, frameworks)]
            situation = "known_place" if usage.phase else "new_phase"
            return [f"{spike}.", setting_for(situation, frameworks)]
        case "leak" if growth:
            rate = size(growth.size / growth.seconds * 60)
            # A slow evaluation after a short training shows no level stretch.
            if usage.phase == "evaluating":
                return [
                    f"{memory} grew by {rate} a minute, and ran out while evaluating.",
                    setting_for("evaluating", frameworks),
                    "If it grew in training too, look for what is kept from every step.",
                ]
            unless = (
                "More" if usage.phase or not usage.is_early else "Unless it was still loading, more"
            )
            return [
                f"{memory} grew steadily, by {rate} a minute.",
                f"{unless} memory only delays the kill.",
                "Look for what is kept from every step: a list of losses or outputs (store "
                "loss.item()), or a cache in the dataset.",
            ]
        case "start_up" if growth:
            what = f" while reading {_name(usage.loading.path)}" if usage.loading else ""
            return [
                f"It was still starting, and took {size(growth.size)} "
                f"in {duration(growth.seconds)}{what}.",
                *(
                    [setting_for("loading", frameworks)]
                    if usage.loading or usage.phase == "loading"
                    else []
                ),
            ]
        case "steady" if largest:
            return ["Its size had settled, too close to the limit to leave room for anything else."]
    if largest and usage.limit and (held := usage.held_by("rank", "workers")) < usage.limit / 2:
        return [
            f"The job's ranks were seen to hold only {size(held)}. Look at what else takes memory "
            "there: a process that came and went, huge pages, or a driver (see /proc/meminfo)."
        ]
    return ["Lower the job's use of RAM, with fewer data workers or a smaller dataset in memory."]


def _fewer_ranks(usage: MemoryPattern, frameworks: set[str]) -> list[str]:
    if not usage.limit or not usage.ranks_are_alike or usage.saving or usage.phase == "saving":
        return []
    if is_sharded(frameworks):
        return ["Fewer ranks will not help: the model is sharded, so each would hold more."]
    largest = max(each.size for each in usage.ranks)
    room = usage.limit - usage.held_by("launcher", "process", "tmpfs", "shmem")
    fitting = min(room // max(largest, 1), len(usage.ranks) - 1)
    if fitting < 1:
        return []
    still = "" if usage.pattern == "steady" else ", though they were still growing"
    count = "1 rank" if fitting == 1 else f"{fitting} ranks"
    return [f"If each is a full replica (DDP), {count} of this size would fit{still}."]


def _more_memory(usage: MemoryPattern) -> list[str]:
    cgroup = usage.shortage.cgroup
    if not cgroup:
        return []
    if usage.job.pod and container_of(cgroup):
        return ["Or raise resources.limits.memory of its container."]
    if cgroup == "/" or container_of(cgroup):
        return ["Or give the container more memory."]
    if "slurmstepd" in cgroup or "/slurm" in cgroup:
        return ["Or ask Slurm for more with --mem."]
    name = os.path.basename(cgroup)
    if name == unit_of(cgroup) or name.endswith(".slice"):
        return [f"Or raise MemoryMax= of {printable(name)}."]
    return [f"Or raise the limit of {printable(cgroup)}."]


def _name(path: str) -> str:
    return printable(os.path.basename(path))
