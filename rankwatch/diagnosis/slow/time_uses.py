"""Divides a profiled rank's time among the reasons for being slow, each with its advice."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from rankwatch.model import pace
from rankwatch.model.averages import mean
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.messages import join, msg, plural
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

_STORAGE = msg(
    "Copy the data to a local disk, or check the file system and its server (iostat -x)."
)
_MORE_WORKERS = msg(
    "Raise the DataLoader's num_workers (Trainer: dataloader_num_workers) if cores are free, or "
    "prepare the data ahead of time."
)
# Translators: these follow "Rank 1 is", or "its workers are".
_DOING = {
    pace.COLLECTING: msg("in Python's garbage collector"),
    pace.STORAGE: msg("waiting for storage"),
    pace.PAGING: msg("waiting for the pages of a mapped file"),
    pace.NETWORK: msg("waiting on a network connection"),
    pace.STOPPED: msg("being paused again and again"),
    pace.SLEEPING: msg("sleeping or blocked"),
    pace.RUNNING: msg("computing"),
}
_BY_STATE = {
    pace.COLLECTING: (
        "slow.garbage_collection",
        msg(
            "Call gc.freeze() after the set-up, or gc.disable() and then gc.collect() at the same "
            "step on every rank (Megatron: --manual-gc)."
        ),
    ),
    pace.STORAGE: ("slow.storage", _STORAGE),
    pace.PAGING: ("slow.storage", _STORAGE),
    pace.NETWORK: (
        "slow.network",
        msg("Move the network call to a background thread, or make it less often."),
    ),
    pace.STOPPED: (
        "slow.stopped",
        msg(
            "Detach the profiler or debugger (py-spy has --nonblocking), or end the tool that "
            "sends SIGSTOP to the rank."
        ),
    ),
}
_WORKERS = {
    pace.RUNNING: (_DOING[pace.RUNNING], _MORE_WORKERS),
    pace.COLLECTING: (
        msg("collecting garbage"),
        msg("Call gc.freeze() before the DataLoader starts."),
    ),
    pace.STORAGE: (
        _DOING[pace.STORAGE],
        join([_STORAGE, msg("A higher num_workers reads more at once.")]),
    ),
    pace.NETWORK: (
        _DOING[pace.NETWORK],
        msg(
            "Keep a local copy of the data, or raise the DataLoader's num_workers and "
            "prefetch_factor."
        ),
    ),
    pace.SLEEPING: (
        _DOING[pace.SLEEPING],
        msg("Raise the DataLoader's num_workers and prefetch_factor."),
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
            advice = msg("Give the job more memory, or turn swap off for it (memory.swap.max=0).")
            return TimeUse(
                "slow.swap", share, msg("swapping, with {size} in swap", size=size(swap)), [advice]
            )
        theirs = [each for each in peer.samples if each.state == key] if peer else []
        place = None if key in (pace.COLLECTING, pace.STOPPED) else _busiest_place(group, theirs)
        if key == pace.SLEEPING:
            reason = SLEEP
            advice = msg(
                "Remove {the_wait}, or move it to a background thread.",
                the_wait=_at(msg("the wait"), place),
            )
        elif key == pace.RUNNING:
            reason = WORK
            advice = msg(
                "Share {the_work} evenly among the ranks, or move it out of the training step.",
                the_work=_at(msg("the work"), place),
            )
        else:
            reason, advice = _BY_STATE[key]
        return TimeUse(reason, share, _at(_DOING[key], place), [advice])

    def _data_loader(self, group: list[Activity]) -> tuple[str, list[str]]:
        loading = [each for each in self._workers if each.phase == "fetching data"]
        ((state, _),) = Counter(each.state for each in loading or group).most_common(1)
        what, advice = _WORKERS.get(state, _WORKERS[pace.SLEEPING])
        doing = _at(
            what, _busiest_place([each for each in loading or group if each.state == state], [])
        )
        if loading:
            return msg("waiting for its DataLoader, whose workers are {doing}", doing=doing), [
                advice
            ]
        if self._workers:
            keep = msg(
                "Set the DataLoader's persistent_workers=True, and raise its prefetch_factor."
            )
            return msg("waiting for its DataLoader"), [keep]
        use_workers = msg(
            "Set the DataLoader's num_workers above 0 (Trainer: dataloader_num_workers)."
        )
        return msg("loading data without workers, {doing}", doing=doing), [use_workers]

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
        cores = _cores(latest.cores)
        if self._mean("throttled") >= _THROTTLED and latest.cgroup:
            where = name_cgroup(latest.cgroup, self._job.pod)
            return TimeUse(
                "slow.cpu_throttled",
                share,
                msg(
                    "throttled by the CPU limit of {cgroup} ({cores})",
                    cgroup=where,
                    cores=_cores(latest.quota or 0),
                ),
                [
                    msg(
                        "Raise the CPU limit (Kubernetes: resources.limits.cpu; Docker: --cpus; "
                        "systemd: CPUQuota), or lower OMP_NUM_THREADS and the DataLoader's "
                        "num_workers."
                    )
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
                msg(
                    "running {threads} busy threads on {cores}", threads=latest.threads, cores=cores
                ),
                [
                    msg(
                        "Set OMP_NUM_THREADS (or torch.set_num_threads) to at most {number}, "
                        "lower the DataLoader's num_workers, or give the rank more cores.",
                        number=latest.cores,
                    )
                ],
            )
        binding = msg(
            "Give each rank cores of its own (Slurm: --cpus-per-task and --cpu-bind; taskset)."
        )
        rivals = [each.rival for each in self._cpu if each.rival]
        if not rivals:
            doing = msg("waiting for a free CPU core (it is allowed {cores})", cores=cores)
            return TimeUse(CPU, share, doing, [binding])
        rival = max(rivals, key=lambda each: (rivals.count(each), each.share))
        ranks = (
            {key.pid: rank for rank, key in self._job.pace.keys.items()} if self._job.pace else {}
        )
        if rival.pid in ranks:
            name: str = msg("rank {rank}", rank=ranks[rival.pid])
            advice: list[str] = [binding]
        else:
            name = printable(rival.name)
            advice = [msg("Stop pid {pid}, or move it to other cores.", pid=rival.pid), binding]
        return TimeUse(
            CPU,
            share,
            msg("sharing a core with {name} (pid {pid})", name=name, pid=rival.pid),
            advice,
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


def _busiest_place(own: list[Activity], theirs: list[Activity]) -> tuple[str, str] | None:
    """Return the function, and its file:line, with the largest excess."""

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
        return printable(function), printable(short_place(file, line))
    return None


def _at(activity: str, place: tuple[str, str] | None) -> str:
    if not place:
        return activity
    function, line = place
    if function == "<module>":
        return msg("{activity} at {line}", activity=activity, line=line)
    return msg("{activity} in {function} ({line})", activity=activity, function=function, line=line)


def _cores(number: float) -> str:
    return plural(1 if number == 1 else 2, "{cores} core", "{cores} cores", cores=f"{number:.3g}")
