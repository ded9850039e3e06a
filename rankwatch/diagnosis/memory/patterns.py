"""Tells apart the ways in which memory runs out."""

import re

from rankwatch.diagnosis.memory.growth import find_growth
from rankwatch.diagnosis.memory.holders import (
    RankUse,
    census_near,
    credit_unmeasured_workers,
    list_holders,
    ranks_at,
)
from rankwatch.diagnosis.memory.oom_limit import Shortage
from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.memory import LARGE_FILE, LOADING_RATE, Surroundings
from rankwatch.model.process import SECOND
from rankwatch.model.report import FileUse, Growth, Holder

# Datasets come as .bin, .h5 and .npz too, so those need a telling name.
WEIGHTS = re.compile(
    r"\.(safetensors|pt|pth|ckpt|gguf|distcp)\b[^/]*$"
    r"|(model|weights|checkpoint|ckpt|optim|shard-)[^/]*\.(bin|h5|npz|msgpack|pkl|tar|tmp)$"
)
# Shares of the memory in use.
_DOMINANT = 0.4
_WORKERS_MATTER = 0.3
_EXPLAINED = 0.5
_SETTLED = 0.85
_FULL = 0.97
_NEW = 0.25  # of a rank, for its growth to be a loading
_ALIKE = 0.5  # the smallest rank against the largest
_ALSO_LOADING = 0.3  # the same, since one rank can be shards ahead
# Growth that is older than the first is no loading, and younger than the second is no leak.
_LONGEST_LOAD_SECONDS = 1800
_SHORTEST_LEAK_SECONDS = 8
# Files are noticed a little after they are mapped, never before.
_MAPPED_JUST_BEFORE = 2 * SECOND
# A worker that is no larger than this against its rank holds only copies of the rank's pages.
_COPY_OF_THE_RANK = 1.25


def surroundings_of(job: JobEvidence, member: Member) -> Surroundings | None:
    """Workers are not sampled, and share their rank's."""
    family = job.seated(member.seat) if member.seat and not member.surroundings else [member]
    known = (each.surroundings for each in family if each.surroundings)
    return max(known, key=lambda each: each.time, default=None)


def files_of(job: JobEvidence, member: Member) -> list[FileUse]:
    """Large files, and a checkpoint that is only just being written."""
    files = {each.path: each for each in job.record_of(member).mapped_files}
    for each in member.open_files:
        if each.size >= LARGE_FILE or WEIGHTS.search(each.path):
            files[each.path] = each
    return sorted(files.values(), key=lambda each: -each.size)


class MemoryPattern:
    def __init__(
        self,
        job: JobEvidence,
        victim: Member,
        time: int,
        shortage: Shortage,
        phase: str | None = None,
    ) -> None:
        self.job, self.victim, self.shortage = job, victim, shortage
        self.phase = phase  # as the victim's stack shows it
        self.around = surroundings_of(job, victim)
        self.limit = shortage.limit or (self.around.host.total if self.around else None)
        self.ranks = ranks_at(job, victim, time, shortage.cgroup)
        holders = census_near(job, time)
        if self.around and holders:
            credit_unmeasured_workers(job, self.ranks, self.around, holders, shortage.cgroup)
        self.holders: list[Holder] = []
        if self.limit and (shortage.cgroup or shortage.scope != "cgroup"):
            self.holders = list_holders(
                job, self.ranks, self.around, holders, shortage.cgroup, self.limit
            )
        self.own, self.growth = self._who_grew(time)
        holder = victim if not self.own or self.own.member.seat == victim.seat else self.own.member
        files = [each for each in files_of(job, holder) if WEIGHTS.search(each.path)]
        self.saving = next((each for each in files if each.access == "writing"), None)
        since = job.record_of(holder).mapped_since
        # Weights can stay mapped for a whole run.
        recent = [
            each for each in files if since.get(each.path, time) >= self.onset - _MAPPED_JUST_BEFORE
        ]
        # Open files are seen at the death, and mappings some time before it.
        self.loading = max(
            (each for each in recent if each.access != "writing"),
            key=lambda each: (each.access == "reading", since.get(each.path, time)),
            default=None,
        )
        self.pattern = self._pattern() if shortage.scope in ("host", "cgroup") else None

    def held_by(self, *kinds: str) -> int:
        return sum(each.size for each in self.holders if each.kind in kinds)

    @property
    def onset(self) -> int:
        """When the growth began."""
        if not self.own or not self.growth:
            return 0
        return self.own.history[-1].time - int(
            (self.growth.seconds + self.growth.stalled_seconds) * SECOND
        )

    @property
    def is_early(self) -> bool:
        """Whether the job can still have been starting."""
        history = self.own.history if self.own else []
        return (
            bool(history) and history[-1].time - history[0].time <= _LONGEST_LOAD_SECONDS * SECOND
        )

    @property
    def ranks_are_alike(self) -> bool:
        sizes = [each.size for each in self.ranks]
        return len(sizes) > 1 and min(sizes) >= _ALIKE * max(sizes)

    def _who_grew(self, time: int) -> tuple[RankUse | None, Growth | None]:
        """The victim's rank, unless another grew far more: the kernel kills by size."""
        cgroup = self.shortage.cgroup
        limit = self.job.cgroup_histories.get(cgroup, []) if cgroup else self.job.host_history
        roomy = [
            each.time
            for each in limit
            if each.time <= time and each.held < _FULL * (self.limit or 0)
        ]
        full_since = min(
            (each.time for each in limit if roomy and each.time > roomy[-1]), default=None
        )
        grown = [(use, find_growth(use.history, full_since)) for use in self.ranks]

        def relevance(pair: tuple[RankUse, Growth | None]) -> tuple[float, bool, int]:
            use, growth = pair
            is_victim = use.member.seat == self.victim.seat
            return growth.size * (2 if is_victim else 1) if growth else 0, is_victim, use.size

        return max(grown, key=relevance, default=(None, None))

    def _pattern(self) -> str | None:
        if not self.own or not self.limit or not self.holders:
            return None
        in_use = sum(each.size for each in self.holders if each.kind != "pinned")
        if self.held_by("process") >= max(_DOMINANT * self.limit, self.held_by("rank", "workers")):
            return "neighbour"
        if self.held_by("tmpfs", "shmem") >= _DOMINANT * self.limit:
            return "tmpfs" if self.held_by("tmpfs") else "shared_memory"
        if (
            self.held_by("launcher") >= _DOMINANT * in_use > 0
            and self.held_by("launcher") > self.own.size
        ):
            return "launcher"
        if in_use < _EXPLAINED * self._taken():
            return None
        if self.held_by("workers") >= _WORKERS_MATTER * in_use and not self._rank_outgrew_workers():
            workers = self.job.record_of(self.own.member).workers
            copies = workers and workers.largest_anon <= _COPY_OF_THE_RANK * self.own.own
            return "copy_on_write" if copies and self._workers_are_forks() else "workers"
        return self._pattern_of_growth()

    def _taken(self) -> int:
        """How much was in use at the kill."""
        assert self.limit
        if not self.shortage.ahead_of_it or not self.around:
            return self.limit
        reading = self.around.limit_at(self.shortage.cgroup)
        return reading.held if reading else self.around.host.total - self.around.host.available

    def _pattern_of_growth(self) -> str | None:
        growth = self.growth
        if not growth:
            explained = sum(each.size for each in self.holders) >= _SETTLED * self._taken()
            return "steady" if explained and self.own and len(self.own.history) > 2 else None
        if (self.saving or self.phase in ("saving", "evaluating")) and growth.flat_seconds:
            return "spike"
        assert self.own
        is_loading = self.phase == "loading" or (self.loading and self.is_early and not self.phase)
        if is_loading and growth.size >= _NEW * self.own.size:
            sizes = [each.size for each in self.ranks]
            all_load = len(sizes) > 1 and min(sizes) >= _ALSO_LOADING * max(sizes)
            return "replicas" if all_load else "start_up"
        if growth.flat_seconds:
            return "spike"
        from_nothing = growth.size >= (1 - _NEW) * self.own.size
        at_loading_speed = growth.size >= LOADING_RATE * growth.seconds
        if growth.seconds < _SHORTEST_LEAK_SECONDS or (
            self.is_early and from_nothing and at_loading_speed
        ):
            return "spike" if self.phase in ("saving", "evaluating") else "start_up"
        return "leak"

    def _rank_outgrew_workers(self) -> bool:
        """In the later half of the growth, which leaves out the rank's own start."""
        assert self.own
        history = self.job.record_of(self.own.member).history
        if not self.growth or not history:
            return False
        halfway = self.onset + self.growth.seconds * SECOND / 2
        before = min(history, key=lambda each: abs(each.time - halfway))
        return self.own.own - before.anon - before.swap > self.own.workers - (before.workers or 0)

    def _workers_are_forks(self) -> bool:
        """A worker that has executed a program of its own shares nothing with its rank."""
        assert self.own
        rank = self.own.member
        workers = [each for each in self.job.seated(rank.seat) if each.role == "worker"]
        return not workers or any(each.command == rank.command for each in workers)
