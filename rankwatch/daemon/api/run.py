"""The daemon's side of `rankwatch run`."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import TypeVar

from rankwatch.daemon.engine import Engine
from rankwatch.daemon.store_writer import JOB_WAIT
from rankwatch.model.errors import BadRequest, NotFound
from rankwatch.model.events import Signalled
from rankwatch.model.evidence import JobEvidence, Node
from rankwatch.model.finished import Finished
from rankwatch.model.lookup import Caller
from rankwatch.model.messages import join, msg
from rankwatch.model.process import Process, ProcessKey, Signal, SignalSender
from rankwatch.model.report import Report
from rankwatch.model.requests import OutputCopied, SignalReceived, WatchCommand, Watching
from rankwatch.model.text import printable
from rankwatch.query.commands import Outcome
from rankwatch.query.reports import as_seen_by
from rankwatch.sources import proc
from rankwatch.sources.python.memory_access import may_open_memory
from rankwatch.sources.streams.tails import Copy

T = TypeVar("T")

# Ranks that got the same signal as their launcher die a moment after it.
STRAGGLER_WAIT = 0.5
# Finding a symbol in a large library takes a while.
LOOKUP_WAIT = 3.0
SAVE_WAIT = 5.0
_MAX_DESCRIPTOR = 1 << 31


class WatchedCommand:
    """The command of one `run`, from before its exec until its report."""

    def __init__(self, engine: Engine, caller: Caller, root: ProcessKey) -> None:
        self._engine = engine
        self._caller = caller
        self._root = root
        self._wants_hook = False
        self._told_after: int | None = None  # the store's recoveries, if it failed at the start
        # Only the engine of one `run` has nobody else to tell, and ends with its command.
        self._is_own_engine = os.getppid() == caller.pid and not engine.top
        self._replacements_told = 0 if self._is_own_engine else len(engine.writer.replacements)
        self.first_job = engine.tracker.jobs_of_command(root)[0].id
        self._outcome = Outcome()
        self._folding = engine.background.spawn(self._fold_old_jobs())

    @classmethod
    async def begin(cls, engine: Engine, caller: Caller, request: WatchCommand) -> "WatchedCommand":
        """Check that the command is the caller's child, and start to watch it."""
        relay = proc.stat(caller.pid)
        if not relay or (engine.top and not proc.descends_from(relay, engine.top)):
            raise NotFound(msg("the caller is outside the tree that this daemon watches"))
        root = await engine.background.call(_child_of, caller.pid, request.pid)
        if not root or not caller.may_watch(root.uid):
            raise BadRequest(msg("pid {pid} is not a child of the caller", pid=request.pid))
        if engine.output and not engine.tracker.has_command(root.key):
            await engine.output.expect_command(root.key, caller.uid)
        await engine.settle()
        if engine.tracker.has_command(root.key):
            raise BadRequest(msg("pid {pid} is already watched as a command", pid=request.pid))
        command = proc.parse_command("\0".join(request.command).encode()[: proc.MAX_COMMAND])
        engine.carry_out(engine.tracker.begin_command(root, relay.key, command))
        watched = cls(engine, caller, root.key)
        watched._wants_hook = request.hook
        await engine.settle()
        return watched

    async def watching(self, warnings: list[str]) -> Watching:
        node, output, hook = self._engine.node, self._engine.output, self._engine.hook
        folder = None
        warnings = [*warnings, *self._new_replacements()]
        if problem := self._engine.writer.problem:
            self._told_after = self._engine.writer.recoveries
            warnings.append(
                msg(
                    "{problem}; if this continues, this job's report will not be saved (see "
                    "RANKWATCH_STATE_DIR)",
                    problem=problem,
                )
            )
        try:
            folder = await hook.start() if hook and self._wants_hook else None
        except OSError as error:
            warnings = [
                *warnings,
                msg(
                    "--hook is ignored, because the folder for its records cannot be created: "
                    "{reason}",
                    reason=error,
                ),
            ]
        if output:
            # So that it knows where the command writes, however soon that ends.
            await self._read_output()
            stacks = await self._engine.background.read(
                self._caller.uid, may_open_memory, self._root
            )
            offers_hook = bool(hook) and not self._wants_hook
            warnings = [*warnings, _what_is_unseen(node, bool(stacks), offers_hook)]
            self._ignore_lines([f"rankwatch: {printable(warning)}" for warning in warnings])
        return Watching(node.tier or "", self.first_job, warnings, not output, folder)

    async def take_note(self, note: SignalReceived | OutputCopied) -> None:
        if isinstance(note, SignalReceived):
            await self._record_signal(note)
        elif self._engine.output and 0 <= note.descriptor < _MAX_DESCRIPTOR:
            copy = Copy(self._caller.pid, note.descriptor, self._caller.uid)
            self._engine.output.note_copy(self._root, copy)

    async def _read(self, read: Callable[[int], T], pid: int) -> T | None:
        return await self._engine.background.read(self._caller.uid, read, pid)

    def _ignore_lines(self, lines: Iterable[str]) -> None:
        if output := self._engine.output:
            output.ignore_lines(self._root, self._caller.uid, lines)

    async def _read_output(self) -> None:
        if output := self._engine.output:
            jobs = self._engine.tracker.jobs_of_command(self._root)
            live = [job for job in jobs if job.id in self._engine.tracker.jobs]
            await asyncio.gather(*map(output.read, live))
            if self._engine.hook:
                await self._engine.hook.read(jobs)

    async def _record_signal(self, received: SignalReceived) -> None:
        if self._engine.node.sees_signals or not 0 < received.number <= signal.SIGRTMAX:
            return
        jobs = [job for job in self._engine.tracker.jobs.values() if self._root in job.members]
        if not all(self._caller.may_see(job.owner) for job in jobs):
            return
        sent = Signal(min(received.time, time.monotonic_ns()), received.number, "kernel", True)
        if received.sender_uid is not None:
            sent.origin = "process"
            pid = received.sender_pid or 0
            unknown = SignalSender(Process(ProcessKey(pid, 0), received.sender_uid, "", ""))
            sent.sender = unknown
            if self._caller.pid_namespace == self._engine.node.pid_namespace:
                known = await self._read(proc.sender, pid)
                sent.sender = (
                    known if known and known.process.uid == received.sender_uid else unknown
                )
        self._engine.apply([Signalled(self._root, sent)])

    async def finish(self, printed: str | None = None) -> Finished:
        """Return the report on the command. `printed` are the lines that `run` itself wrote."""
        engine = self._engine
        self._ignore_lines(printed.split("\n") if printed else [])

        def all_ended() -> bool:
            engine.carry_out(engine.tracker.finish_command(self._root))
            return all(job.ended for job in engine.tracker.jobs_of_command(self._root))

        await engine.settle()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(engine.until(all_ended), STRAGGLER_WAIT)
        await self._read_output()
        await engine.background.finish_lookups(LOOKUP_WAIT)
        left = await engine.writer.save_or_note(JOB_WAIT, SAVE_WAIT)
        await engine.settle()
        engine.announce_verdicts(only=engine.tracker.jobs_of_command(self._root))
        if self._is_own_engine and left is not None:  # whose exit `run` waits for, if all is saved
            await engine.writer.save_or_note(left, SAVE_WAIT)
        jobs = engine.tracker.jobs_of_command(self._root)
        outcome = deepcopy(self._outcome)  # since these can still change
        self._add_to(outcome, jobs)
        if not (chosen := outcome.report()):
            raise NotFound(msg("nothing was recorded of the command"))
        report = as_seen_by(self._caller, chosen)
        is_saved = not any(job.id in engine.writer.unsaved for job in jobs)
        warnings = self._new_replacements()
        is_behind = left is None and report.job.id in engine.writer.unsaved
        if is_behind and self._told_after != engine.writer.recoveries:
            warnings += self._where_the_report_is(report)
        return Finished(**vars(report), warnings=warnings, is_saved=is_saved)

    def _new_replacements(self) -> list[str]:
        new = self._engine.writer.replacements[self._replacements_told :]
        self._replacements_told += len(new)
        return new

    def _where_the_report_is(self, report: Report) -> list[str]:
        """Say nothing of a store that is merely slow, if `why` will find the report."""
        writer = self._engine.writer
        problem, is_kept = writer.problem, report.job.id in writer.notes.kept_whole
        if not problem and (is_kept or not report.final or not self._is_own_engine):
            return []
        if not self._is_own_engine:
            return [
                msg(
                    "{problem}; the daemon keeps this job's report in memory, and tries again",
                    problem=problem,
                )
            ]
        if not report.final:
            return [
                msg(
                    "{problem}; rankwatch keeps trying until the job's last process has ended",
                    problem=problem,
                )
            ]
        if is_kept:
            return [
                msg(
                    "{problem}; this job's report is saved next to the store, and the next "
                    "`rankwatch run` will add it",
                    problem=problem,
                )
            ]
        if problem:
            return [
                msg(
                    "{problem}; this job's report is not kept (see RANKWATCH_STATE_DIR)",
                    problem=problem,
                )
            ]
        return [msg("the store does not answer; this job's report may not be kept")]

    async def _fold_old_jobs(self) -> None:
        """Keep only what the outcome needs of them, since a script can restart a job for ever."""
        while True:
            await self._engine.progress()
            self._add_to(self._outcome, self._engine.tracker.take_old_jobs(self._root))

    def _add_to(self, outcome: Outcome, jobs: list[JobEvidence]) -> None:
        # Through sudo, the command can have started another user's job.
        sees_all = self._caller.owner == os.geteuid()  # its own engine knows no more than it may
        for job in sorted(jobs, key=lambda job: job.started):
            if sees_all or self._caller.may_see(job.owner):
                outcome.add(self._engine.writer.report_on(job))

    def close(self) -> None:
        self._folding.cancel()
        if self._engine.output:
            self._engine.output.forget_command(self._root)
        self._engine.carry_out(self._engine.tracker.forget_command(self._root))


def _what_is_unseen(node: Node, has_stacks: bool, offers_hook: bool) -> str:
    parts = [
        msg("the {tier} tier cannot see signal senders", tier=node.tier)
        if has_stacks
        else msg(
            "the {tier} tier cannot see signal senders or stacks (ptrace is denied)", tier=node.tier
        )
    ]
    if offers_hook:
        parts.append(msg("`run --hook` adds exact exceptions and crash lines"))
    return join([*parts, msg("see `rankwatch doctor`")], msg("; "))


def _child_of(parent: int, pid_in_namespace: int) -> Process | None:
    def matching(pid: int) -> Process | None:
        found = proc.stat(pid)
        child = proc.process(found) if found and found.parent == parent else None
        return child if child and child.ns_pid == pid_in_namespace else None

    return matching(pid_in_namespace) or next(filter(None, map(matching, proc.pids())), None)
