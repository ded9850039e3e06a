"""Describes a hang and what to do about it, while the job hangs and after it has ended."""

import shlex
from signal import SIGSTOP

from rankwatch.diagnosis.case import Verdict
from rankwatch.diagnosis.hangs.classify import Hang, is_whole_job_here
from rankwatch.diagnosis.hangs.positions import Position
from rankwatch.model.heartbeats import TRANSFERS, AnyCall, Network, Silence, Wait
from rankwatch.model.report import Cause
from rankwatch.model.text import (
    is_library,
    printable,
    rank_list,
    sentence,
    short_place,
    signal_name,
    size,
)

_PLAIN = {
    "lock": "blocked waiting for a lock, a queue or another thread",
    "sleep": "sleeping",
    "input": "blocked waiting for input",
    "child": "blocked waiting for a child process",
    "other": "asleep",
}
_DATA_LOADER = (
    "Its DataLoader's workers deliver nothing. Look at what they read, and set "
    "DataLoader(timeout=...) so that this raises. num_workers=0 shows whether forking is to blame."
)
_STORAGE = "Check the file system and the disk or server behind it (dmesg, mount, nfsstat)."

_EXCUSES = {
    "saving": "saving",
    "evaluating": "evaluating",
    "generating": "generating",
    "compiling": "compiling",
    "own_task": "at work on a task of its own",
    "starting": "still starting up",
    "usual": "at a place where it has been slow before",
    "idle": "idle",
    "unread": "at work on something that cannot be seen without its stack",
}
_LONGER_TIMEOUT = "pass a longer timeout to init_process_group (Trainer: ddp_timeout)"
_NO_STACKS = "Its Python stack: `rankwatch doctor` says what it takes to read that."
_ASK_ELSEWHERE = "Ask all of the job's nodes with `rankwatch why --hosts`."


def _why_no_stack(position: Position) -> list[str]:
    if position.stack:
        return []
    if position.view.is_near_limit:
        return ["Its Python stack: that is not read so close to a memory limit."]
    return [_NO_STACKS] * position.lacks_ebpf


def describe_blockage(position: Position) -> tuple[str, str]:
    """Return what follows 'is', and the advice."""
    wait = position.wait or Wait("other")
    target = printable(wait.target) if wait.target else None
    match wait.kind:
        case "stopped":
            return _stopped(position, target)
        case "full_pipe":
            return (
                f"blocked writing to {target or 'a pipe'}, which is full because nothing reads it",
                "Make whatever reads that output keep reading (a pager, tee, a log collector, a "
                "parent process), or send it to a file.",
            )
        case "lock_file":
            remove = f"delete it: rm {shlex.quote(target)}" if target else "delete the lock file"
            return (
                f"blocked waiting for the lock file {target or 'of a build or a cache'}",
                "A run that was killed while building or downloading leaves such a lock behind. "
                f"Unless another job is at work there, {remove}",
            )
        case "file_lock":
            holder = f", which pid {wait.holder} holds" if wait.holder else ""
            return (
                f"blocked waiting for a lock on {target or 'a file'}{holder}",
                "The lock is released when its holder ends. If that is another rank, do not enter "
                "a collective while holding it.",
            )
        case "file":
            return f"blocked waiting for I/O on {target or 'a file'}", _STORAGE
        case "kernel":
            where = f" ({target})" if target else ""
            return (
                f"blocked waiting in the kernel{where}",
                f"A driver or a file system hangs. {_STORAGE}",
            )
        case "socket":
            return (
                f"blocked waiting on a connection{f' to {target}' if target else ''}",
                f"Check that server, and give the call{own_line(position, ' at ')} a timeout.",
            )
        case "gpu":
            return (
                "blocked waiting for its own GPU",
                f"What it queued{own_line(position, ' before ')} hangs, or is slow. "
                "CUDA_LAUNCH_BLOCKING=1 shows the kernel. If it has to take so long, "
                f"{_LONGER_TIMEOUT}.",
            )
        case "pipe":
            what = f"blocked waiting for data on {target or 'a pipe'}"
        case _:
            what = f"blocked waiting for input on {target}" if target else _PLAIN[wait.kind]
    if worker := position.view.stuck_worker:
        frame = next((each for each in worker.stack if not is_library(each.file)), worker.stack[0])
        place = printable(f"{frame.function} ({short_place(frame.file, frame.line)})")
        return f"blocked waiting for its DataLoader's workers, one of them in {place}", _DATA_LOADER
    if any(each.function == "_try_get_data" for each in position.stack):
        return "blocked waiting for its DataLoader's workers", _DATA_LOADER
    if position.view.polled_file and wait.kind == "sleep":
        what = f"blocked waiting for the file {printable(position.view.polled_file)}"
    return what, f"Look at why it does not get past{own_line(position, ' ') or ' that'}."


def own_line(position: Position, before: str) -> str:
    frame = next((each for each in position.stack if not is_library(each.file)), None)
    return f"{before}{printable(short_place(frame.file, frame.line))}" if frame else ""


def _stopped(position: Position, by: str | None) -> tuple[str, str]:
    case = position.case
    stops = (each for each in reversed(case.member.signals) if each.number == SIGSTOP)
    if not by and (sent := next(stops, None)):
        by = signal_name(sent.number) + (
            f" from {case.name_sender(sent.sender)}" if sent.sender else ""
        )
    if by == "a debugger":
        return "stopped by a debugger", "Let it continue, or detach the debugger."
    return f"stopped{f' by {by}' if by else ''}", f"kill -CONT {case.key.pid} lets it go on."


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
            verdict.basis = self._basis()
            verdict.missing += _why_no_stack(self._culprits[0])
        if any(each.has_dump for each in self._waiting):
            verdict.basis.append("The calls are from the dumps of PyTorch's Flight Recorder.")
        return verdict

    def _excused(self, doing: str) -> Verdict:
        if not self._over:
            waiting, late = self._who(self._waiting), self._who(self._culprits, capital=False)
            summary = (
                f"{waiting} {self._are(self._waiting)} waiting{self._where()} for {late}, which "
                f"{self._are(self._culprits)} {doing}."
            )
            missing = _why_no_stack(self._culprits[0]) if self._hang.excuse == "unread" else []
            return Verdict("running", "inferred", summary, missing=missing)
        advice = f"If that may take so long, {_LONGER_TIMEOUT}. Otherwise share it among the ranks."
        cause: Cause = "hang_blocked" if self._hang.excuse == "idle" else "hang_straggler"
        summary = f"{self._subject()} {doing}{self._meanwhile()}"
        return Verdict(cause, "inferred", summary, [advice], self._basis())

    def _blocked(self) -> Verdict:
        state, advice = describe_blockage(self._culprits[0])
        if len(self._culprits) > 1:
            state = state.replace("waiting for its ", "waiting for their ", 1)
        return Verdict(
            "hang_blocked", "inferred", f"{self._subject()} {state}{self._meanwhile()}", [advice]
        )

    def _straggler(self) -> Verdict:
        first = self._culprits[0]
        doing = "fetching data" if first.phase == "fetching data" else "computing"
        advice = (
            f"Slow is not dead: look at why it takes so long{own_line(first, ' at ')}. An endless "
            "loop, an outsized batch, compiling and a throttled GPU all look like this. If it has "
            f"to, {_LONGER_TIMEOUT}."
        )
        return Verdict(
            "hang_straggler",
            "inferred",
            f"{self._subject()} still {doing}{self._meanwhile()}",
            [advice],
        )

    def _left(self) -> Verdict:
        joining = all(each.in_rendezvous for each in self._waiting)
        return Verdict(
            "hang_blocked" if joining else "hang_mismatch",
            "inferred",
            f"{self._who(self._culprits)} had already exited with status 0{self._meanwhile()}",
            [
                "Look at why it left before init_process_group."
                if joining
                else "Make every rank run the same collectives, and the same number of steps."
            ],
        )

    def _unseen(self) -> Verdict:
        return Verdict(
            "unknown",
            "unknown",
            f"{self._who(self._culprits)} never arrived{self._meanwhile()}",
            [f"Look at what it was doing{own_line(self._culprits[0], ' at ')}."],
            missing=["Whether it was blocked or computing: it ended before it could be looked at."],
        )

    def _mismatch(self) -> Verdict:
        calls = self._hang.calls
        groups: dict[str, list[Position]] = {}
        first_group = self._culprits[0].group
        for each in [*self._culprits, *self._waiting]:
            call = calls.get(each.rank) or each.call
            what = (
                _name(call, each.rank in calls or each.has_exact_count, with_size=True)
                if call
                else "a rendezvous"
                if each.in_rendezvous
                else each.op
            )
            if each.function == "barrier" and each.uses_nccl and call and call == each.call:
                what = f"barrier ({what})"  # which NCCL does not have
            # A rank can have run ahead of the call at which they parted.
            line = own_line(each, " at ") if call == each.call and not each.ran_ahead else ""
            if frame := next((work.frame for work in each.works if work.call == call), None):
                line = f" at {printable(short_place(frame.file, frame.line))}"
            is_apart = (
                each.rank not in calls and first_group and each.group not in (None, first_group)
            )
            other = " of another group" if is_apart else ""
            groups.setdefault(f"{what or 'a collective'}{other}{line}", []).append(each)
        sides = [
            f"{self._who(ranks, capital=False, pid=False)} in {what}"
            for what, ranks in groups.items()
        ]
        verb = "were" if self._over else "are"
        ops = {each.op for each in [*self._culprits, *self._waiting]}
        basis = (
            "Every rank waits to receive, and none sends."
            if ops == {"recv"}
            else "Every rank waits to send, and none receives."
            if ops == {"send"}
            else "Every rank waits, and not in the same call."
        )
        return Verdict(
            "hang_mismatch",
            "observed" if calls else "inferred",
            f"The ranks {verb} in collectives that do not match: {'; '.join(sides[:3])}.",
            [
                "Every rank must call the same collectives in the same order and size. Look for a "
                "branch on the rank or on the data, such as logging or a skipped batch. "
                "TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call."
            ],
            [] if calls else [basis],
        )

    def _transport(self) -> Verdict:
        network = self._silence.network or Network()
        down = [printable(each.name) for each in network.links if not each.up]
        trouble = f"the link {down[0]} is down" if down else None
        if not trouble and network.unanswered:
            trouble = f"{network.unanswered[0]} does not answer"
        who = self._who(self._waiting, pid=len(self._waiting) == 1)
        stuck = f"{who} {self._are(self._waiting)} stuck{self._where()}"
        if trouble:
            advice = (
                "Have an administrator check that link, its cable and its switch."
                if down
                else "Check whether that node is up, and the network and firewall in between."
            )
            basis = [
                f"What was sent to {each} was not acknowledged." for each in network.unanswered[:2]
            ]
            return Verdict("hang_transport", "inferred", f"{stuck}: {trouble}.", [advice], basis)
        missing = []
        if any(each.uses_nccl for each in self._waiting):
            missing.append("Whether a GPU hangs in an earlier kernel, which looks the same.")
        advice = (
            "Check that they all pass the same group. Then suspect the way between them: "
            "NCCL_DEBUG=INFO shows it, and NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 tries another."
        )
        summary = f"{stuck}, and no rank is missing."
        is_unread = self._waiting[0].has_dump and not self._silence.network
        basis = [] if is_unread else ["No link that they use is down."]
        return Verdict("hang_transport", "inferred", summary, [advice], basis, missing=missing)

    def _rendezvous(self) -> Verdict:
        first = self._waiting[0]
        slot, job = first.case.member.seat, first.case.job
        assert slot
        at = f" at {printable(slot.values.rendezvous)}" if slot.values.rendezvous else ""
        stuck = (
            f"{self._who(self._waiting)} {self._are(self._waiting)} blocked in the rendezvous{at}"
        )
        advice = (
            "Check that every node has started its ranks, with the same MASTER_ADDR, MASTER_PORT "
            "and world size, and that no firewall is in between."
        )
        if job.launcher and is_whole_job_here(first):
            summary = f"{stuck}, though every rank has reached it."
            advice = (
                "Check MASTER_ADDR and MASTER_PORT, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
            )
        elif job.launcher:
            size_, here = slot.values.world_size, {each.rank for each in self._waiting}
            absent = [each for each in range(min(size_, 1 << 16)) if each not in here]
            verb = "never" if self._over else "has not yet"
            some = "" if len(absent) == 1 else "at least one of "
            summary = f"{stuck}: {some}{rank_list(absent)} of {size_} {verb} joined it."
        else:
            summary = f"{stuck}, which its peers have not joined."
        return Verdict("hang_blocked", "inferred", summary, [advice])

    def _elsewhere(self) -> Verdict:
        summary = (
            f"{self._who(self._waiting)} {self._are(self._waiting)} waiting{self._where()} "
            "for ranks on other nodes."
        )
        return Verdict(
            "unknown",
            "unknown",
            summary,
            [_ASK_ELSEWHERE],
            ["No rank here holds it up, and no link here is down."],
            missing=["Which rank has not arrived, and why."],
        )

    def _uncounted(self) -> Verdict:
        who = self._who(self._waiting, pid=False)
        lacks_ebpf = self._waiting[0].lacks_ebpf
        why = "only eBPF counts collectives" if lacks_ebpf else "they could not be compared"
        return Verdict(
            "unknown",
            "unknown",
            f"{who} {self._are(self._waiting)} all stuck waiting for each other.",
            [
                "Compare their lines: every rank must call the same collectives in the same order "
                "and size, which TORCH_DISTRIBUTED_DEBUG=DETAIL checks. Then suspect the network."
            ],
            ["No rank has moved or printed since." if lacks_ebpf else "Every rank is in a call."],
            missing=[f"Whether their calls match: {why}."],
        )

    def _on_gpus(self) -> Verdict:
        who = self._who(self._waiting, pid=False)
        return Verdict(
            "unknown",
            "unknown",
            f"{who} {self._are(self._waiting)} all waiting for their GPUs.",
            ["CUDA_LAUNCH_BLOCKING=1 shows the kernel, and NCCL_DEBUG=INFO each call of NCCL."],
            ["None of them has left the CUDA driver, or printed anything."],
            missing=["Whether that is a long kernel, or calls of NCCL that could not be compared."],
        )

    def _basis(self) -> list[str]:
        first = self._culprits[0]
        counts = [
            each.count
            for each in first.heartbeat.used
            if first.behind
            and each.library == first.behind.library
            and each.identity == first.behind.identity
        ]
        if first.behind and counts:
            return [
                f"It had entered {min(counts):,} collectives, and its peers {first.behind.count:,}."
            ]
        if self._waiting and first.lacks_ebpf and not first.has_dump:
            return ["Its peers stand still as in a collective, and no further step was printed."]
        if self._waiting and not any(each.waits for each in self._waiting):
            return ["Its peers wait for their GPUs, as in a call of NCCL that was not counted."]
        if self._waiting:
            return ["Its peers have entered that call, and it has not."]
        return ["No rank computes, reads or writes."]

    def _subject(self) -> str:
        return f"{self._who(self._culprits)} {self._are(self._culprits)}"

    def _meanwhile(self) -> str:
        if not self._waiting:
            return "."
        first = self._named_waiter()
        # With several groups or a pipeline, some only wait for those that wait.
        apart = [
            each
            for each in self._waiting
            if each.work and first.work and each.work.group != first.work.group
        ]
        alike = [each for each in self._waiting if each not in apart]
        who = self._who(alike, capital=False, pid=False)
        verb = "waited" if self._over else "waits" if len(alike) == 1 else "wait"
        others = (
            f", and {self._who(apart, capital=False, pid=False)} in other calls" if apart else ""
        )
        return f", while {who} {verb}{self._where()}{others}."

    def _named_waiter(self) -> Position:
        """Return the waiting rank whose call the answer names."""
        return max(self._waiting, key=lambda each: bool(each.call))

    def _where(self) -> str:
        first = self._named_waiter()
        if first.call:
            return f" in {_name(first.call, first.has_exact_count)}"
        return " in the rendezvous" if first.in_rendezvous else f" in {first.op or 'a collective'}"

    def _are(self, positions: list[Position]) -> str:
        return (("is", "are"), ("was", "were"))[self._over][len(positions) > 1]

    def _who(self, positions: list[Position], capital: bool = True, pid: bool = True) -> str:
        first = positions[0].case
        if len(positions) > 1:
            who = rank_list([each.rank for each in positions])
        else:
            who = f"{first.short_name} (pid {first.key.pid})" if pid else first.short_name
        return sentence(who) if capital and first.job.launcher else who


def _name(call: AnyCall, numbered: bool, with_size: bool = False) -> str:
    number = f" #{call.number}" if numbered and call.op not in TRANSFERS else ""
    elements = call.elements and f"{call.elements:,} element{'s' * (call.elements > 1)}"
    amount = size(call.size) if call.size else elements
    return f"{call.op}{number}{f' of {amount}' if with_size and amount else ''}"
