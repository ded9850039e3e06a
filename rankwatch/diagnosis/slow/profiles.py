"""Decides whether a profile shows a slow job, and says who is to blame and why."""

from collections import Counter

from rankwatch.diagnosis.hangs.messages import NO_STACK, NO_STACK_NEAR_LIMIT
from rankwatch.diagnosis.slow.time_uses import (
    CPU,
    SIDE_WORK,
    SLEEP,
    WORK,
    RankProfile,
    largest_excess,
    share_of,
)
from rankwatch.model.averages import mean, median
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.folding import some_ranks
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.pace import (
    LATE_RANKS,
    LEAST_LOSS,
    SLOW_GPU,
    UNEVEN,
    WHOLE_JOB,
    Interval,
    Profile,
    gap,
    gap_error,
    halves,
    loss,
    lowest,
    merged,
)
from rankwatch.model.process import SECOND
from rankwatch.model.slowdowns import Pace, PacePoint, Slow
from rankwatch.model.text import duration, name_pid, sentence, timestamp

_STANDARD_ERRORS = 2.5
_THROTTLING = {
    "heat": msg("overheating"),
    "power cap": msg("power cap"),
    "power brake": msg("power brake"),
    "hardware slowdown": msg("hardware slowdown"),
}
_GPU_ADVICE = {
    "heat": msg("Ask an administrator to check the GPU's cooling (nvidia-smi -q -d TEMPERATURE)."),
    "power cap": msg(
        "Compare the GPU's power limit with that of the others (nvidia-smi -q -d POWER; -pl sets "
        "it)."
    ),
    "power brake": msg("Ask an administrator to check the node's power supplies."),
    "hardware slowdown": msg(
        "Ask an administrator to check the GPU's cooling and the node's power supplies."
    ),
    None: msg("Reset the GPU's clocks, which may be locked (nvidia-smi -rgc and -rac, as root)."),
}


def slow_of(job: JobEvidence) -> Slow | None:
    """Return the job's latest slowdown, also one that is over."""
    if not (slowdown := job.slowdown):
        return None
    slow = judge(job, slowdown.profile, is_over=bool(slowdown.until) or job.ranks_are_dead)
    until = timestamp(slowdown.until + job.node.clock_offset) if slowdown.until else None
    return slow and slow.replace(until=until)


def pace_of(job: JobEvidence) -> Pace | None:
    if not job.pace or len(job.pace.history) < 2:
        return None
    ranks, unit, profile = sorted(job.pace.keys), job.pace.unit, job.pace.node_profile
    points = [
        PacePoint(
            timestamp(each.end + job.node.clock_offset),
            round((each.end - each.start) / SECOND, 1),
            (seconds := each.step_seconds(unit)) and float(f"{seconds:.3g}"),
            [round(each.ranks[rank].waiting, 2) for rank in ranks],
        )
        for each in job.pace.history
    ]
    uses = RankProfile(job, profile, profile.ranks[0]).uses() if profile else []
    uses = [each.replace(share=round(each.share, 2)) for each in uses if each.share >= 0.02]
    return Pace(ranks, unit, points, job.pace.is_pipeline, uses)


def judge(job: JobEvidence, profile: Profile, is_over: bool = False) -> Slow | None:
    """Return what the profile shows, or None if the time that seemed lost has a good reason."""
    return _Judge(job, profile, is_over).verdict()


def percent(share: float) -> str:
    return f"{max(share, 0):.0%}"


class _Judge:
    def __init__(self, job: JobEvidence, profile: Profile, is_over: bool) -> None:
        self._job, self._profile, self._whole = job, profile, merged(profile.intervals)
        self._is_over = is_over
        self._rank = RankProfile(job, profile, profile.ranks[0])
        self._peer = None if profile.peer is None else RankProfile(job, profile, profile.peer)
        self._uses = self._rank.uses(self._peer)
        self._peer_uses = self._peer.uses() if self._peer else []
        self._lost = loss(profile, self._whole)

    def verdict(self) -> Slow | None:
        kind = self._profile.kind
        parts = halves(self._profile.intervals)
        # Printed steps are read only every few seconds.
        known = (
            half for half in parts if kind != WHOLE_JOB or half.step_seconds(self._profile.unit)
        )
        if any(loss(self._profile, half) < self._lost / 3 for half in known):
            return None
        if not self._keeps_stepping(parts):
            return None
        explain = {
            LATE_RANKS: self._late_ranks,
            SLOW_GPU: self._slow_gpu,
            UNEVEN: self._uneven,
            WHOLE_JOB: self._whole_job,
        }
        slow = explain[kind]()
        return slow if slow and slow.lost_share >= LEAST_LOSS[kind] else None

    def _keeps_stepping(self, parts: tuple[Interval, Interval]) -> bool:
        """Whether it is no single long pause. Without any count, a peer has to be seen to move."""
        if all(half.has_advanced for half in parts):
            return True
        samples = self._peer.samples if self._peer else []
        middle = len(samples) // 2
        return all(
            any(each.frames != part[0].frames for each in part)
            for part in (samples[:middle], samples[middle:])
        )

    def _late_ranks(self) -> Slow | None:
        ranks, whole = self._profile.ranks, self._whole
        assert self._peer  # a rank is late only beside others
        lost = self._lost - max(self._side_work(), 0)
        lost -= self._rank.sleep_where_it_waits(self._peer)
        found = largest_excess(self._uses, self._peer_uses)
        if not found or lost < _STANDARD_ERRORS * gap_error(whole, ranks):
            return None
        bounds = self._bounds_on_a_gpu()
        lost, is_upper_bound = min([lost, *bounds]), self._uses_gpus and not bounds
        use, excess = found
        # The waits are estimates, so the stacks have to bear them out.
        is_plain = use.reason in (WORK, SLEEP)
        if excess < lost / 4 or (is_plain and self._rank.excess_at_lines(self._peer) < lost / 2):
            return None
        # Stages differ by design, and without stacks any work may be saving or a wait.
        if self._is_pipeline or whole.is_rough or not self._rank.has_stacks:
            if is_plain:
                return None
            lost = min(lost, excess)
        others = [rank for rank in whole.waits if rank not in ranks]
        theirs, own = median(whole.waits[n] for n in others), mean(whole.waits[n] for n in ranks)
        basis = msg(
            "{others} waited {their_share} of the time, and {late} waited {share}, in {samples}.",
            others=sentence(some_ranks(others)),
            their_share=percent(theirs),
            late=some_ranks(ranks),
            share=percent(own),
            samples=self._samples,
        )
        share = share_of(self._uses, use.reason)
        spent = msg(
            "Rank {rank} spent {share} of its time on this, and rank {other} spent {their_share}.",
            rank=ranks[0],
            share=percent(share),
            other=self._profile.peer,
            their_share=percent(share - excess),
        )
        # Translators: the slow rank, as in "it is waiting for storage".
        subject = msg("it") if len(ranks) == 1 else self._first_rank
        summary = self._blame(lost, is_upper_bound, self._is(subject, use.doing))
        slow = self._slow(ranks, lost, use.reason, summary, use.advice, [basis, spent])
        if not self._rank.has_stacks:
            slow.missing.append(NO_STACK_NEAR_LIMIT if use.reason == "slow.swap" else NO_STACK)
        if is_upper_bound:
            slow.missing.append(
                msg("Whether the rank's GPU had queued work meanwhile, which would lower the cost.")
            )
        return slow

    def _bounds_on_a_gpu(self) -> list[float]:
        """Return what the loss cannot exceed. A rank costs nothing while its GPU has work."""
        profile, whole = self._profile, self._whole
        load, now = whole.ranks[profile.ranks[0]].utilization, whole.step_seconds(profile.unit)
        bounds = [] if load is None else [1 - load / 100]
        return bounds + (
            [1 - profile.usual / now] if now and profile.usual and self._uses_gpus else []
        )

    def _slow_gpu(self) -> Slow | None:
        ranks, times = self._profile.ranks, self._whole.ranks
        own = times[ranks[0]].clock
        theirs = [each.clock for rank, each in times.items() if rank not in ranks and each.clock]
        models = {
            gpu.name
            for rank in self._job.current_ranks
            for gpu in (rank.gpu_sample.gpus if rank.gpu_sample else [])
        }
        if not own or not theirs or len(models) > 1:
            return None
        details = (each.details for each in self._profile.intervals if each.details)
        reasons = Counter(name for each in details for name in each.throttling)
        reason = min(
            reasons, key=lambda name: (-reasons[name], name == "hardware slowdown"), default=None
        )
        clocks = {"clock": f"{own:,.0f}", "theirs": f"{median(theirs):,.0f}"}
        if reason:
            state = msg(
                "throttled ({reason}) to {clock} MHz, against {theirs} MHz for the others",
                reason=_THROTTLING.get(reason, reason),
                **clocks,
            )
        else:
            state = msg(
                "running at only {clock} MHz, against {theirs} MHz for the others", **clocks
            )
        gpu = msg("its GPU") if len(ranks) == 1 else msg("the GPU of rank {rank}", rank=ranks[0])
        summary = self._blame(self._lost, True, self._is(gpu, state))
        advice: list[str] = [
            _GPU_ADVICE.get(reason, _GPU_ADVICE["heat"]),
            msg("Use another GPU until this one is fixed."),
        ]
        basis = msg(
            "NVML's clock readings over {duration}, while the GPUs were busy.", duration=self._span
        )
        slow = self._slow(
            ranks,
            self._lost,
            "slow.gpu_throttled" if reason else "slow.gpu_clock",
            summary,
            advice,
            [basis],
        )
        slow.missing.append(
            msg("How long the GPU's kernels take. Memory-bound kernels lose less time.")
        )
        return slow

    def _uneven(self) -> Slow | None:
        # Ranks that take turns on too few cores wait for each other too.
        lacking = ("slow.cpu_throttled", "slow.threads", CPU, SIDE_WORK)
        lost = self._lost - max(
            sum(share_of(uses, reason) for reason in lacking)
            for uses in (self._uses, self._peer_uses)
        )
        lost -= self._rank.share_between_steps - share_of(self._uses, SIDE_WORK)
        if self._is_pipeline or self._whole.is_rough or self._widest_gap > lost / 2:
            return None
        changes = (
            msg(
                "The slowest rank changed from step to step, which cost the job about {share} of "
                "its time.",
                share=percent(lost),
            )
            if self._is_over
            else msg(
                "The slowest rank changes from step to step, which costs the job about {share} of "
                "its time.",
                share=percent(lost),
            )
        )
        basis = msg(
            "The ranks waited for each other {share} of the time, and no rank much less than the "
            "others, in {samples}.",
            share=percent(self._lost),
            samples=self._samples,
        )
        for use in self._uses:
            both = mean(share_of(each, use.reason) for each in (self._uses, self._peer_uses))
            if (
                use.reason not in (WORK, SLEEP, *lacking)
                and both >= lost / len(self._whole.ranks) / 2
            ):
                doing = self._first_is(msg("sometimes {doing}", doing=use.doing))
                summary = join([changes, msg("{clause}.", clause=doing)])
                return self._slow([], lost, "slow.uneven", summary, use.advice, [basis])
        summary = join([changes, msg("The likely cause is uneven data.")])
        advice = msg(
            "Give the ranks batches of equal cost: group samples by length (Trainer: "
            "group_by_length), pack sequences, or accumulate gradients over more batches."
        )
        return self._slow([], lost, "slow.uneven", summary, [advice], [basis])

    def _whole_job(self) -> Slow | None:
        profile, now = self._profile, self._whole.step_seconds(self._profile.unit)
        side = self._rank.share_between_steps
        if not now or not profile.usual or self._widest_gap >= self._lost / 2:
            return None
        lost = 1 - profile.usual / max(now * (1 - side), 1e-9)
        times = {"before": duration(profile.usual), "now": duration(now)}
        change = (
            msg("a step went from {before} to {now}", **times)
            if profile.unit == "step"
            else msg("the time between collectives went from {before} to {now}", **times)
        )
        slower = (
            msg(
                "The whole job was slower than before, which cost about {share} of its time: "
                "{change}.",
                share=percent(lost),
                change=change,
            )
            if self._is_over
            else msg(
                "The whole job is slower than before, which costs about {share} of its time: "
                "{change}.",
                share=percent(lost),
                change=change,
            )
        )
        waiting, before = mean(self._whole.waits.values()), profile.usual_waiting or 0
        basis = msg(
            "The ranks waited {share} of the time, and {before} before.",
            share=percent(waiting),
            before=percent(before),
        )
        found = largest_excess(self._uses, [])
        if waiting - before * (1 - lost) >= lost / 2 or not found:
            where = msg("The time is spent in collectives, or on the GPUs.")
            advice: list[str] = [
                msg(
                    "Check the network links and the GPUs (ibstat, nvidia-smi -q -d PERFORMANCE), "
                    "and whether batches or sequences have grown."
                )
            ]
        else:
            rare = (each for each in self._uses if each.reason not in (WORK, SLEEP, SIDE_WORK))
            use = max(rare, key=lambda each: each.share, default=found[0])
            use = use if use.share >= lost / 2 else found[0]
            where = msg(
                "{rank_is_doing} {share} of the time.",
                rank_is_doing=self._first_is(use.doing),
                share=percent(use.share),
            )
            is_plain = use.reason in (WORK, SLEEP)
            advice = (
                [msg("Check what has changed in the code or the data at that line.")]
                if is_plain
                else use.advice
            )
        return self._slow([], lost, "slow.whole_job", join([slower, where]), advice, [basis])

    def _slow(
        self,
        ranks: list[int],
        lost: float,
        reason: str,
        summary: str,
        advice: list[str],
        basis: list[str],
    ) -> Slow:
        since = timestamp(self._profile.since + self._job.node.clock_offset)
        return Slow(sorted(ranks), since, round(lost, 2), summary, advice, reason, basis=basis)

    def _blame(self, lost: float, is_upper_bound: bool, why: str) -> str:
        ranks = self._profile.ranks
        values = {
            "who": sentence(self._first_rank if len(ranks) == 1 else some_ranks(ranks)),
            "share": msg("up to {percent}", percent=percent(lost))
            if is_upper_bound
            else msg("about {percent}", percent=percent(lost)),
            "why": why,
        }
        if self._is_over:
            return plural(
                len(ranks),
                "{who} was slow and cost the job {share} of its time: {why}.",
                "{who} were slow and cost the job {share} of its time: {why}.",
                **values,
            )
        return plural(
            len(ranks),
            "{who} is slow and costs the job {share} of its time: {why}.",
            "{who} are slow and cost the job {share} of its time: {why}.",
            **values,
        )

    def _is(self, subject: str, doing: str) -> str:
        if self._is_over:
            # Translators: {doing} is a phrase such as "waiting for storage".
            return msg("{subject} was {doing}", subject=subject, doing=doing)
        return msg("{subject} is {doing}", subject=subject, doing=doing)

    def _first_is(self, doing: str) -> str:
        return self._is(sentence(msg("rank {rank}", rank=self._profile.ranks[0])), doing)

    def _side_work(self) -> float:
        return share_of(self._uses, SIDE_WORK) - share_of(self._peer_uses, SIDE_WORK)

    @property
    def _first_rank(self) -> str:
        name, pid = msg("rank {rank}", rank=self._profile.ranks[0]), self._profile.pid
        return msg("{name} ({details})", name=name, details=name_pid(pid)) if pid else name

    @property
    def _widest_gap(self) -> float:
        return gap(self._whole.waits, lowest(self._whole.waits))

    @property
    def _is_pipeline(self) -> bool:
        samples = [*self._rank.samples, *(self._peer.samples if self._peer else [])]
        return self._profile.is_pipeline or any(each.is_transfer for each in samples)

    @property
    def _uses_gpus(self) -> bool:
        beats = (rank.heartbeat for rank in self._job.current_ranks if rank.heartbeat)
        spins = any(each.waiting > each.asleep for each in self._whole.ranks.values())
        return spins or any(beat.has_called_nccl for beat in beats)

    @property
    def _span(self) -> str:
        return duration((self._whole.end - self._whole.start) / SECOND)

    @property
    def _samples(self) -> str:
        return plural(
            self._whole.rounds,
            "{count} sample over {duration}",
            "{count} samples over {duration}",
            duration=self._span,
        )
