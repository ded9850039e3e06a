"""Describes a hang and what to do about it, while the job hangs and after it has ended."""

from rankwatch.diagnosis.case import Verdict
from rankwatch.diagnosis.hangs.blocked import (
    FIND_THE_LINE,
    LONGER_TIMEOUT,
    describe_blockage,
    own_line,
)
from rankwatch.diagnosis.hangs.call_names import explain_number, name_call
from rankwatch.diagnosis.hangs.classify import Hang, is_whole_job_here
from rankwatch.diagnosis.hangs.positions import Position
from rankwatch.model.heartbeats import Network, Silence
from rankwatch.model.messages import join, msg, plural, sentence
from rankwatch.model.report import Cause
from rankwatch.model.text import name_pid, printable, rank_list, short_place

_EXCUSES = {
    "saving": msg("busy saving"),
    "evaluating": msg("busy evaluating"),
    "generating": msg("busy generating"),
    "compiling": msg("busy compiling"),
    "own_task": msg("working on a task of its own"),
    "starting": msg("still starting up"),
    "usual": msg("at a line where it has been slow before"),
    "idle": msg("idle"),
    "unread": msg("doing work that cannot be identified without its stack"),
}
NO_STACK = msg("The rank's Python stack. `rankwatch doctor` says what is needed to read it.")
NO_STACK_NEAR_LIMIT = msg(
    "The rank's Python stack: rankwatch does not read it so close to a memory limit."
)
_MAX_SIDES = 3


def _why_no_stack(position: Position) -> list[str]:
    if position.stack:
        return []
    if position.view.is_near_limit:
        return [NO_STACK_NEAR_LIMIT]
    return [NO_STACK] if position.lacks_ebpf else []


class Wording:
    def __init__(self, hang: Hang, silence: Silence, over: bool) -> None:
        self._hang, self._silence, self._over = hang, silence, over
        self._culprits, self._waiting = hang.culprits, hang.waiting

    def verdict(self) -> Verdict:
        """An excuse holds only while the job lives."""
        hang = self._hang
        if hang.excuse in _EXCUSES:
            return self._excused(_EXCUSES[hang.excuse])
        explain = {
            "blocked": self._blocked,
            "straggler": self._straggler,
            "left": self._left,
            "unseen": self._unseen,
            "mismatch": self._mismatch,
            "transport": self._transport,
            "rendezvous": self._rendezvous,
            "elsewhere": self._elsewhere,
            "uncounted": self._uncounted,
            "on_gpus": self._on_gpus,
        }[hang.kind]
        verdict = explain()
        if hang.kind in ("blocked", "straggler", "unseen"):
            verdict.basis = [self._basis()]
            verdict.missing += _why_no_stack(self._culprits[0])
        if hang.kind in ("blocked", "straggler", "unseen", "left", "transport"):
            verdict.basis += self._about_the_number()
        if any(each.has_dump for each in self._waiting):
            verdict.basis.append(msg("The calls are from the dumps of PyTorch's Flight Recorder."))
        return verdict

    def _excused(self, doing: str) -> Verdict:
        if not self._over:
            summary: str = plural(
                len(self._culprits),
                "{others_are_waiting} for {late}, which is {state}.",
                "{others_are_waiting} for {late}, which are {state}.",
                others_are_waiting=self._are(
                    self._waiting, msg("waiting in {call}", call=self._call())
                ),
                late=self._who(self._culprits, capital=False),
                state=doing,
            )
            missing = _why_no_stack(self._culprits[0]) if self._hang.excuse == "unread" else []
            return Verdict(
                "running", "inferred", summary, basis=self._about_the_number(), missing=missing
            )
        advice = join([LONGER_TIMEOUT, msg("Otherwise share the work among the ranks.")])
        cause: Cause = "hang_blocked" if self._hang.excuse == "idle" else "hang_straggler"
        summary = self._with_waiters(self._are(self._culprits, doing))
        return Verdict(
            cause, "inferred", summary, [advice], [self._basis(), *self._about_the_number()]
        )

    def _blocked(self) -> Verdict:
        state, advice = describe_blockage(self._culprits[0], len(self._culprits))
        summary = self._with_waiters(self._are(self._culprits, state))
        return Verdict("hang_blocked", "inferred", summary, [advice])

    def _straggler(self) -> Verdict:
        first = self._culprits[0]
        doing = (
            msg("still fetching data") if first.phase == "fetching data" else msg("still computing")
        )
        check = (
            msg(
                "Check the code at {line} for an endless loop, a very large batch, compiling or a "
                "throttled GPU.",
                line=line,
            )
            if (line := own_line(first))
            else msg(
                "Check that rank for an endless loop, a very large batch, compiling or a "
                "throttled GPU."
            )
        )
        summary = self._with_waiters(self._are(self._culprits, doing))
        return Verdict("hang_straggler", "inferred", summary, [join([check, LONGER_TIMEOUT])])

    def _left(self) -> Verdict:
        joining = all(each.in_rendezvous for each in self._waiting)
        exited = msg("{who} had already exited with status 0", who=self._who(self._culprits))
        return Verdict(
            "hang_blocked" if joining else "hang_mismatch",
            "inferred",
            self._with_waiters(exited),
            [
                msg("Check the script for a return or sys.exit(0) before init_process_group.")
                if joining
                else msg("Make every rank run the same collectives, and the same number of steps.")
            ],
        )

    def _unseen(self) -> Verdict:
        line = own_line(self._culprits[0])
        return Verdict(
            "unknown",
            "unknown",
            self._with_waiters(msg("{who} never arrived", who=self._who(self._culprits))),
            [msg("Check what the code at {line} was doing.", line=line) if line else FIND_THE_LINE],
            missing=[
                msg(
                    "Whether the rank was blocked or computing: it ended before rankwatch could "
                    "inspect it."
                )
            ],
        )

    def _mismatch(self) -> Verdict:
        calls, everyone = self._hang.calls, [*self._culprits, *self._waiting]
        groups: dict[str, list[Position]] = {}
        for each in everyone:
            groups.setdefault(self._side_of(each), []).append(each)
        shown = list(groups.items())[:_MAX_SIDES]
        sides = join(
            (
                msg("{who} in {call}", who=self._who(ranks, capital=False, pid=False), call=call)
                for call, ranks in shown
            ),
            msg("; "),
        )
        ops = {each.op for each in everyone}
        if calls:
            basis: list[str] = [msg("rankwatch compared the calls that the ranks entered.")]
        elif ops == {"recv"}:
            basis = [msg("Every rank waits to receive, and none sends.")]
        elif ops == {"send"}:
            basis = [msg("Every rank waits to send, and none receives.")]
        else:
            basis = [msg("Every rank waits, but not in the same call.")]
        notes = [
            note for _, (each, *_) in shown for note in explain_number(each, calls.get(each.rank))
        ]
        return Verdict(
            "hang_mismatch",
            "observed" if calls else "inferred",
            msg("The ranks were in collectives that do not match: {calls}.", calls=sides)
            if self._over
            else msg("The ranks are in collectives that do not match: {calls}.", calls=sides),
            [
                msg(
                    "Every rank must call the same collectives in the same order and size. Look "
                    "for an `if` that depends on the rank or on the data, such as logging or a "
                    "skipped batch. TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call."
                )
            ],
            basis + notes[:1],
        )

    def _side_of(self, position: Position) -> str:
        """Return the call by which a rank takes part in a mismatch, with its line."""
        differing = self._hang.calls.get(position.rank)
        call = differing or position.call
        name = name_call(position, differing, with_size=True)
        if position.function == "barrier" and position.uses_nccl and call and call == position.call:
            name = msg("barrier ({call})", call=name)  # which NCCL does not have
        first_group = self._culprits[0].group
        if not differing and first_group and position.group not in (None, first_group):
            name = msg("{call} of another group", call=name)
        # A rank can have run ahead of the call at which they parted.
        line = own_line(position) if call == position.call and not position.ran_ahead else None
        if frame := next((work.frame for work in position.works if work.call == call), None):
            line = printable(short_place(frame.file, frame.line))
        return msg("{call} at {line}", call=name, line=line) if line else name

    def _transport(self) -> Verdict:
        network = self._silence.network or Network()
        down = [printable(each.name) for each in network.links if not each.up]
        stuck = self._are(self._waiting, msg("stuck in {call}", call=self._call()))
        basis: list[str] = [
            msg("Data sent to {address} was not acknowledged.", address=each)
            for each in network.unanswered[:2]
        ]
        missing: list[str] = []
        if down:
            summary = msg(
                "{ranks_are_stuck}: the link {link} is down.", ranks_are_stuck=stuck, link=down[0]
            )
            advice = msg(
                "Ask an administrator to check that network link, its cable and its switch."
            )
        elif network.unanswered:
            summary = msg(
                "{ranks_are_stuck}: {address} does not answer.",
                ranks_are_stuck=stuck,
                address=network.unanswered[0],
            )
            advice = msg("Check whether that node is up, and the network and firewall in between.")
        else:
            summary = msg("{ranks_are_stuck}, and no rank is missing.", ranks_are_stuck=stuck)
            advice = msg(
                "Check that all ranks pass the same group. Then check the connection between "
                "them: NCCL_DEBUG=INFO shows the transport, and NCCL_P2P_DISABLE=1 or "
                "NCCL_IB_DISABLE=1 tries another."
            )
            is_unread = self._waiting[0].has_dump and not self._silence.network
            basis = [] if is_unread else [msg("No network link that the ranks use is down.")]
            if any(each.uses_nccl for each in self._waiting):
                missing = [msg("Whether a GPU hangs in an earlier kernel, which looks the same.")]
        return Verdict("hang_transport", "inferred", summary, [advice], basis, missing=missing)

    def _rendezvous(self) -> Verdict:
        first = self._waiting[0]
        slot, job = first.case.member.seat, first.case.job
        assert slot
        stuck = self._are(
            self._waiting,
            msg("blocked in the rendezvous at {address}", address=printable(address))
            if (address := slot.values.rendezvous)
            else msg("blocked in the rendezvous"),
        )
        advice = msg(
            "Check that every node has started its ranks, with the same MASTER_ADDR, MASTER_PORT "
            "and world size, and that no firewall is in between."
        )
        if job.launcher and is_whole_job_here(first):
            summary = msg(
                "{ranks_are_stuck}, though every rank has reached it.", ranks_are_stuck=stuck
            )
            advice = msg(
                "Check MASTER_ADDR and MASTER_PORT, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
            )
        elif job.launcher:
            size, here = slot.values.world_size, {each.rank for each in self._waiting}
            absent = [each for each in range(min(size, 1 << 16)) if each not in here]
            who = plural(
                len(absent),
                "{ranks} of {world_size}",
                "at least one of {ranks} of {world_size}",
                ranks=rank_list(absent),
                world_size=size,
            )
            summary = (
                msg(
                    "{ranks_are_stuck}: {absent} never joined it.",
                    ranks_are_stuck=stuck,
                    absent=who,
                )
                if self._over
                else msg(
                    "{ranks_are_stuck}: {absent} has not yet joined it.",
                    ranks_are_stuck=stuck,
                    absent=who,
                )
            )
        else:
            summary = msg(
                "{ranks_are_stuck}, which the other ranks have not joined.", ranks_are_stuck=stuck
            )
        return Verdict("hang_blocked", "inferred", summary, [advice])

    def _elsewhere(self) -> Verdict:
        waiting = self._are(self._waiting, msg("waiting in {call}", call=self._call()))
        return Verdict(
            "unknown",
            "unknown",
            msg("{ranks_are_waiting} for ranks on other nodes.", ranks_are_waiting=waiting),
            [msg("Ask all of the job's nodes with `rankwatch why --hosts`.")],
            [msg("No rank here is late, and no network link here is down.")],
            missing=[msg("Which rank has not arrived, and why.")],
        )

    def _uncounted(self) -> Verdict:
        if self._waiting[0].lacks_ebpf:
            basis = msg("No rank has made progress or printed anything since the hang began.")
            missing = msg("Whether the ranks' calls match: only eBPF counts collectives.")
        else:
            basis = msg("Every rank is in a call.")
            missing = msg("Whether the ranks' calls match: they could not be compared.")
        who = self._who(self._waiting, pid=False)
        return Verdict(
            "unknown",
            "unknown",
            msg("{who} were all stuck waiting for each other.", who=who)
            if self._over
            else msg("{who} are all stuck waiting for each other.", who=who),
            [
                msg(
                    "Compare the ranks' lines: every rank must call the same collectives in the "
                    "same order and size, which TORCH_DISTRIBUTED_DEBUG=DETAIL checks. Then check "
                    "the network."
                )
            ],
            [basis],
            missing=[missing],
        )

    def _on_gpus(self) -> Verdict:
        who = self._who(self._waiting, pid=False)
        return Verdict(
            "unknown",
            "unknown",
            msg("{who} were all waiting for their GPUs.", who=who)
            if self._over
            else msg("{who} are all waiting for their GPUs.", who=who),
            [
                msg(
                    "Set CUDA_LAUNCH_BLOCKING=1 to see the GPU kernel, and NCCL_DEBUG=INFO to see "
                    "each NCCL call."
                )
            ],
            [msg("No rank has returned from the CUDA driver, or printed anything.")],
            missing=[
                msg("Whether the GPUs run a long kernel, or NCCL calls that could not be compared.")
            ],
        )

    def _basis(self) -> str:
        first = self._culprits[0]
        counts = [
            each.count
            for each in first.heartbeat.used
            if first.behind
            and each.library == first.behind.library
            and each.identity == first.behind.identity
        ]
        who = self._who([first], pid=False)
        if first.behind and counts:
            return plural(
                min(counts),
                "{who} had entered {count} collective, and the other ranks {theirs}.",
                "{who} had entered {count} collectives, and the other ranks {theirs}.",
                who=who,
                theirs=f"{first.behind.count:,}",
            )
        if self._waiting and first.lacks_ebpf and not first.has_dump:
            return msg(
                "The other ranks seem to wait in a collective, and no further step was printed."
            )
        if self._waiting and not any(each.waits for each in self._waiting):
            return msg(
                "The other ranks wait for their GPUs, as they would in an NCCL call that was not "
                "counted."
            )
        if self._waiting:
            return msg("{who} has not entered the call that the other ranks wait in.", who=who)
        return msg("No rank computes, reads or writes.")

    def _with_waiters(self, clause: str) -> str:
        """Return the clause about the culprits as a sentence that also says who waits."""
        if not self._waiting:
            return msg("{clause}.", clause=clause)
        first = self._named_waiter()
        # With several groups or a pipeline, some only wait for those that wait.
        apart = [
            each
            for each in self._waiting
            if each.work and first.work and each.work.group != first.work.group
        ]
        alike = [each for each in self._waiting if each not in apart]
        who, call = self._who(alike, capital=False, pid=False), self._call()
        if self._over:
            wait = msg("{waiters} waited in {call}", waiters=who, call=call)
        else:
            wait = plural(
                len(alike),
                "{waiters} waits in {call}",
                "{waiters} wait in {call}",
                waiters=who,
                call=call,
            )
        if apart:
            rest = self._who(apart, capital=False, pid=False)
            wait = msg("{some_wait}, and {rest} in other calls", some_wait=wait, rest=rest)
        return msg("{clause}, while {others_wait}.", clause=clause, others_wait=wait)

    def _named_waiter(self) -> Position:
        """Return the waiting rank whose call the answer names."""
        return max(self._waiting, key=lambda each: bool(each.call))

    def _call(self) -> str:
        return name_call(self._named_waiter())

    def _about_the_number(self) -> list[str]:
        return explain_number(self._named_waiter()) if self._waiting else []

    def _are(self, positions: list[Position], state: str) -> str:
        count, who = len(positions), self._who(positions)
        if self._over:
            # Translators: {state} is a phrase such as "blocked waiting for input".
            return plural(
                count, "{ranks} was {state}", "{ranks} were {state}", ranks=who, state=state
            )
        return plural(count, "{ranks} is {state}", "{ranks} are {state}", ranks=who, state=state)

    def _who(self, positions: list[Position], capital: bool = True, pid: bool = True) -> str:
        first = positions[0].case
        if len(positions) > 1:
            who = rank_list([each.rank for each in positions])
        elif pid:
            who = msg("{name} ({details})", name=first.short_name, details=name_pid(first.key.pid))
        else:
            who = first.short_name
        return sentence(who) if capital and first.job.launcher else who
