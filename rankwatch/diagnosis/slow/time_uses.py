"""Divides a profiled rank's time among the reasons for being slow, each with its advice."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from rankwatch.model import pace
from rankwatch.model.averages import mean
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.pace import Activity, CpuUse, Profile, merged
from rankwatch.model.process import SECOND
from rankwatch.model.slowdowns import TimeUse
from rankwatch.model.text import name_cgroup, printable, short_place, size

SIDE_WORK, WORK, SLEEP, CPU = "side_work", "slow.work", "slow.sleep", "slow.cpu_shared"
# Not part of a training step, and often one rank's task by design.
_SIDE_PHASES = ("saving", "evaluating", "generating", "compiling", "loading")
_A_PAUSE = SECOND // 2
_THROTTLED = 0.1
_OVERSUBSCRIBED = 1.3

_STORAGE = "Copy the data to a local disk, or check the file system and its server (iostat -x)."
_BY_STATE = {
    pace.COLLECTING: (
        "slow.garbage_collection",
        "in Python's garbage collector",
        "Call gc.freeze() after the set-up, or gc.disable() and then gc.collect() at the same "
        "step on every rank (Megatron: --manual-gc).",
    ),
    pace.STORAGE: ("slow.storage", "waiting for storage{at}", _STORAGE),
    pace.PAGING: ("slow.storage", "waiting for the pages of a mapped file{at}", _STORAGE),
    pace.NETWORK: (
        "slow.network",
        "waiting on a network connection{at}",
        "Move that call to a background thread, or make it less often.",
    ),
    pace.STOPPED: (
        "slow.stopped",
        "being paused again and again",
        "Detach the profiler or debugger (py-spy has --nonblocking), or end the tool that sends "
        "it SIGSTOP.",
    ),
    pace.SLEEPING: (
        SLEEP,
        "sleeping or blocked{at}",
        "Remove the wait{at}, or move it to a background thread.",
    ),
    pace.RUNNING: (
        WORK,
        "computing{at}",
        "Share the work{at} evenly among the ranks, or move it out of the training step.",
    ),
}
_MORE_WORKERS = (
    "Raise the DataLoader's num_workers (Trainer: dataloader_num_workers) if cores are free, or "
    "prepare the data ahead of time."
)
_WORKERS = {
    pace.RUNNING: ("computing", _MORE_WORKERS),
    pace.COLLECTING: ("collecting garbage", "Call gc.freeze() before the DataLoader starts."),
    pace.STORAGE: ("waiting for storage", f"{_STORAGE} A higher num_workers reads more at once."),
    pace.NETWORK: (
        "waiting on a network connection",
        "Keep a local copy of the data, or raise the DataLoader's num_workers and prefetch_factor.",
    ),
    pace.SLEEPING: (
        "sleeping or blocked",
        "Raise the DataLoader's num_workers and prefetch_factor.",
    ),
}
_WORKERS[pace.PAGING] = _WORKERS[pace.STORAGE]


class RankProfile:
    """The samples of one rank."""

    def __init__(self, job: JobEvidence, profile: Profile, rank: int) -> None:
        self._job, self._rank, self._whole = job, rank, merged(profile.intervals)
        details = [each.details for each in profile.intervals if each.details]
        self.samples = _with_all_of_io(
            [d.activities[n] for d in details for n in d.samples.get(rank, [])]
        )
        is_first = rank == profile.ranks[0]
        self._workers = [d.activities[n] for d in details for n in d.workers if is_first]
        self._cpu = [d.cpu[rank] for d in details if rank in d.cpu]

    @property
    def has_stacks(self) -> bool:
        return any(each.frames for each in self.samples)

    @property
    def share_between_steps(self) -> float:
        """That of the phases which are not part of a step, with the waiting in them."""
        return len(self._side_work(None)) / max(len(self.samples), 1)

    def sleep_where_it_waits(self, peer: "RankProfile") -> float:
        """Return the share that it slept at lines where the peer waited. That is the same wait."""
        theirs = Counter((_line(each), each.state) for each in peer.samples if each.frames)
        own = Counter(_line(each) for each in self.samples if each.state == pace.SLEEPING)
        # A stack is read a moment after the state, so a few samples have the next line's.
        alike = (
            min(count, theirs[line, pace.WAITING])
            for line, count in own.items()
            if theirs[line, pace.WAITING] > 4 * theirs[line, pace.SLEEPING]
        )
        return sum(alike) / max(len(self.samples), 1)

    def excess_at_lines(self, peer: "RankProfile") -> float:
        """Return the share of its steps' time that it spent at lines beyond what the peer did."""
        side = self._side_work(peer)
        own = (each for at, each in enumerate(self.samples) if at not in side)
        excess = Counter(map(_line, own)) - Counter(map(_line, peer.samples))
        return excess.total() / max(len(self.samples), 1)

    def uses(self, peer: "RankProfile | None" = None) -> list[TimeUse]:
        """Return what its time goes to. Lines are those at which it exceeds the peer most."""
        side = {at for at in self._side_work(peer) if self.samples[at].state != pace.WAITING}
        groups: dict[str, list[Activity]] = {}
        for index, each in enumerate(self.samples):
            if index not in side and each.state != pace.WAITING:
                is_data = each.phase == "fetching data" and each.state != pace.COLLECTING
                groups.setdefault("data" if is_data else each.state, []).append(each)
        uses = [self._use(key, group, peer) for key, group in groups.items()]
        uses.append(TimeUse(SIDE_WORK, len(side) / max(len(self.samples), 1), "", []))
        return self._with_cpu(uses, peer)

    def _side_work(self, peer: "RankProfile | None") -> set[int]:
        """Return the samples that are not part of a step.

        Besides the known phases, those are a first rank's occasional long turns in code of its own.
        """
        named = {at for at, each in enumerate(self.samples) if each.phase in _SIDE_PHASES}
        slots = (rank.seat.values for rank in self._job.with_role("rank") if rank.seat)
        firsts = {0, *(each.rank for each in slots if each.local_rank == 0)}
        if not peer or self._rank not in firsts:
            return named
        shared = {(at.file, at.line) for each in peer.samples for at in each.frames}

        def is_its_own(index: int) -> bool:
            each = self.samples[index]
            is_plain = each.phase != "fetching data" and each.state != pace.COLLECTING
            return is_plain and any((at.file, at.line) not in shared for at in each.frames)

        whole = self._whole
        least = _A_PAUSE * len(self.samples) / (whole.end - whole.start)
        turns = [list(run) for own, run in groupby(range(len(self.samples)), is_its_own) if own]
        turns = [each for each in turns if len(each) >= least]
        is_every_step = 0 < (whole.steps.number or whole.calls.number) <= 2 * len(turns) > 4
        return named if is_every_step else named.union(*turns)

    def _use(self, key: str, group: list[Activity], peer: "RankProfile | None") -> TimeUse:
        share = len(group) / len(self.samples)
        if key == "data":
            return TimeUse("slow.data_loader", share, *self._data_loader(group))
        swap = max((each.swap for each in self._cpu), default=0)
        if key == pace.PAGING and swap:
            advice = "Give the job more memory, or turn swap off for it (memory.swap.max=0)."
            return TimeUse("slow.swap", share, f"swapping, with {size(swap)} in swap", [advice])
        reason, doing, advice = _BY_STATE[key]
        theirs = [each for each in peer.samples if each.state == key] if peer else []
        at = _at(group, theirs)
        return TimeUse(reason, share, doing.format(at=at), [advice.format(at=at)])

    def _data_loader(self, group: list[Activity]) -> tuple[str, list[str]]:
        loading = [each for each in self._workers if each.phase == "fetching data"]
        ((state, _),) = Counter(each.state for each in loading or group).most_common(1)
        doing, advice = _WORKERS.get(state, _WORKERS[pace.SLEEPING])
        at = _at([each for each in loading or group if each.state == state], [])
        if loading:
            return f"waiting for its DataLoader, whose workers are {doing}{at}", [advice]
        if self._workers:
            keep = "Set the DataLoader's persistent_workers=True, and raise its prefetch_factor."
            return "waiting for its DataLoader", [keep]
        use_workers = "Set the DataLoader's num_workers above 0 (Trainer: dataloader_num_workers)."
        return f"loading data without workers, {doing}{at}", [use_workers]

    def _with_cpu(self, uses: list[TimeUse], peer: "RankProfile | None") -> list[TimeUse]:
        """Take from its computing the time in which it spun for its GPU, or had no core."""
        work = next((each for each in uses if each.reason == WORK), None)
        if not work:
            return uses
        own = self._whole.ranks[self._rank]
        ready = sum(each.state in (pace.RUNNING, pace.COLLECTING) for each in self.samples)
        ready_share, work.share = ready / len(self.samples), work.share - own.waiting + own.asleep
        if not self._cpu:
            return uses
        running, delayed = (self._mean(name) for name in ("running", "delayed"))
        # Some kernels do not count a throttled thread as waiting for a core.
        if self._mean("throttled") >= _THROTTLED:
            delayed = max(delayed, ready_share - running)
        lacked = max(work.share, 0) * delayed / max(running + delayed, 0.01)
        work.share -= lacked
        lack = self._lack_of_cpu(lacked, peer)
        # The script sleeps while its other threads take turns.
        for each in uses if lack.reason == "slow.threads" else ():
            if each.reason in (WORK, SLEEP):
                lack.share, each.share = lack.share + each.share, 0.0
        return [*uses, lack]

    def _lack_of_cpu(self, share: float, peer: "RankProfile | None") -> TimeUse:
        latest: CpuUse = max(reversed(self._cpu), key=lambda each: each.throttled)
        cores = _count(latest.cores, "core")
        if self._mean("throttled") >= _THROTTLED and latest.cgroup:
            where = name_cgroup(latest.cgroup, self._job.pod)
            return TimeUse(
                "slow.cpu_throttled",
                share,
                f"throttled by the CPU limit of {where} ({_count(latest.quota or 0, 'core')})",
                [
                    "Raise that limit (Kubernetes: resources.limits.cpu; Docker: --cpus; systemd: "
                    "CPUQuota), or lower OMP_NUM_THREADS and the DataLoader's num_workers."
                ],
            )
        wanted = self._mean("runnable")
        is_alone_in_it = not peer or wanted > _OVERSUBSCRIBED * peer._mean("runnable")
        if (
            latest.threads > latest.cores
            and wanted > _OVERSUBSCRIBED * latest.cores
            and is_alone_in_it
        ):
            return TimeUse(
                "slow.threads",
                share,
                f"running {latest.threads} busy threads on {cores}",
                [
                    f"Set OMP_NUM_THREADS (or torch.set_num_threads) to at most {latest.cores}, "
                    "lower the DataLoader's num_workers, or give the rank more cores."
                ],
            )
        binding = (
            "Give each rank cores of its own (Slurm: --cpus-per-task and --cpu-bind; taskset)."
        )
        rivals = [each.rival for each in self._cpu if each.rival]
        if not rivals:
            return TimeUse(CPU, share, f"waiting for a free core; it may use {cores}", [binding])
        rival = max(rivals, key=lambda each: (rivals.count(each), each.share))
        ranks = (
            {key.pid: rank for rank, key in self._job.pace.keys.items()} if self._job.pace else {}
        )
        name = f"rank {ranks[rival.pid]}" if rival.pid in ranks else printable(rival.name)
        move = [] if rival.pid in ranks else [f"Stop pid {rival.pid}, or move it to other cores."]
        return TimeUse(
            CPU, share, f"sharing a core with {name} (pid {rival.pid})", [*move, binding]
        )

    def _mean(self, name: str) -> float:
        return mean(getattr(each, name) for each in self._cpu) if self._cpu else 0.0


def share_of(uses: Iterable[TimeUse], reason: str) -> float:
    return sum(each.share for each in uses if each.reason == reason)


def largest_excess(uses: list[TimeUse], usual: list[TimeUse]) -> tuple[TimeUse, float] | None:
    """Return the use by which a rank most exceeds another, and by how much."""
    plain = (WORK, SLEEP, CPU, "slow.threads")

    def excess(use: TimeUse) -> float:
        alike = plain if use.reason == "slow.threads" else (use.reason,)
        return share_of(uses, use.reason) - sum(share_of(usual, each) for each in alike)

    ranked = [each for each in uses if each.reason != SIDE_WORK]
    best = max(ranked, key=lambda each: (excess(each), each.share), default=None)
    return (best, excess(best)) if best else None


def _with_all_of_io(samples: list[Activity]) -> list[Activity]:
    """Count as storage the running at a line that often waits for it: that is the kernel's part."""
    counts = Counter((_line(each), each.state) for each in samples if each.frames)
    return [
        each.replace(state=pace.STORAGE)
        if each.state == pace.RUNNING
        and 4 * counts[_line(each), pace.STORAGE] > counts[_line(each), pace.RUNNING]
        else each
        for each in samples
    ]


def _line(activity: Activity) -> tuple[object, ...]:
    return activity.phase, *((at.file, at.line) for at in activity.frames)


def _at(own: list[Activity], theirs: list[Activity]) -> str:
    """Return ' in f (file:line)' for the function, and its line, with the largest excess."""

    def counts(samples: list[Activity]) -> Counter[tuple[str, str, int | None]]:
        return Counter(
            (at.file, at.function, at.line) for each in samples for at in each.frames[:1]
        )

    by_line = counts(own) - counts(theirs)
    by_function: Counter[tuple[str, str]] = Counter()
    for (file, function, _), count in by_line.items():
        by_function[file, function] += count
    for (file, function), _ in by_function.most_common(1):
        line = next(key[2] for key, _ in by_line.most_common() if key[:2] == (file, function))
        place = short_place(file, line)
        return printable(f" at {place}" if function == "<module>" else f" in {function} ({place})")
    return ""


def _count(number: float, noun: str) -> str:
    return f"{number:.3g} {noun}{'' if number == 1 else 's'}"
