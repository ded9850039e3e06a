"""Decides which of a script's programs its outcome is about. That one is the rank.

Those above it are wrappers, which only pass its end on. Those beside it are helpers.
"""

from signal import SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGTERM

from rankwatch.diagnosis.case import Case, IndexedJob
from rankwatch.diagnosis.raised import UNLOADING, lacks_a_file, parting_error, says_nothing
from rankwatch.diagnosis.symptoms import PROMPTLY, with_symptom
from rankwatch.model.evidence import JobEvidence, Member, Role
from rankwatch.model.process import SECOND

_STOPS = (SIGTERM, SIGKILL, SIGINT, SIGHUP, SIGPIPE)
# With no other link, a script's failure is its step's only if it follows this soon.
_AT_ONCE = SECOND // 2
# The rest of a pipeline ends this soon after its first program.
_END_OF_INPUT = SECOND // 2


def with_final_roles(job: JobEvidence) -> IndexedJob:
    """Return the job with the principal of each slot as its rank, and with its helpers."""
    job = IndexedJob.of(job)
    changed = {}
    for holder in job.with_role("rank"):
        family = list(job.seated(holder.seat))
        if len(family) == 1:
            continue
        principal = _Script(job, holder, family).principal()
        above = [each.key for each in job.ancestors_of(principal)]
        for each in family:
            role: Role = "rank" if each is principal else "worker"
            role = "wrapper" if each.key in above else role
            if role != each.role and (principal is not holder or each.is_step):
                changed[each.key] = each.replace(role=role)
    for rank in job.current_ranks[:1]:
        for helper in job.helpers:
            changed[helper.key] = helper.replace(
                role="worker", seat=rank.seat, is_step=True, progress=None
            )
    return job.with_members(changed) if changed else job


def was_cleaned_up(case: Case) -> bool:
    """Whether its own script or parent ended it, as one ends a helper that is no longer needed."""
    job, sent = case.job, case.trigger
    number = sent.number if sent else case.exit_signal or (case.exit_code or 0) - 128
    if number not in _STOPS or case.is_oom_victim:
        return False
    if not sent or not sent.sender:
        return not job.node.sees_signals and _outlived_the_work(case)
    lineage = [sent.sender.process, *sent.sender.ancestors]
    if sent.origin != "process" or lineage[0].program == "timeout":
        return False
    if case.key in (each.key for each in lineage):  # its own child
        return False
    above = {each.key: each for each in job.ancestors_of(case.member)}
    # A script that was asked to stop is passing that on.
    if script := next((above[each.key] for each in lineage if each.key in above), None):
        return not any(asked.number in _STOPS[:-1] for asked in script.signals)
    return any(each.key in job.starters for each in lineage[:2]) and _outlived_the_work(case)


def _outlived_the_work(case: Case) -> bool:
    """Whether it ended just after a job or a program that had been started after it."""
    job, started = case.job, case.key.start
    ends = [
        other.exit.time
        for other in job.seated(case.member.seat)
        if other.is_step
        and other.exit
        and (other.key.start, other.key.pid) > (started, case.key.pid)
        if not job.descends(other, case.member)
    ]
    return any(0 <= case.exit_time - (end or 0) <= PROMPTLY for end in (*ends, job.other_ended_at))


def passes_on(parent: Case, child: Case) -> bool:
    """Whether its status is what a shell, make or a Python script makes of the child's."""
    if parent.raised:
        return parent.raised.type.endswith("CalledProcessError")
    if number := child.exit_signal:
        return parent.exit_code in (128 + number, 256 - number) or parent.exit_signal == number
    return parent.exit_code == child.exit_code


class _Script:
    """The processes of one slot."""

    def __init__(self, job: IndexedJob, holder: Member, family: list[Member]) -> None:
        assert holder.seat
        self._job, self._holder = job, holder
        self._top = job.members.get(holder.seat.first)
        programs = [
            each
            for each in family
            if each is not self._top and self._is_a_program(each) and (each.is_step or each.exit)
        ]
        programs.sort(key=lambda each: (each.key.start, each.key.pid))
        self._programs = [with_symptom(job, each) for each in programs]

    def principal(self) -> Member:
        if not self._top or not self._programs:
            return self._holder
        top = with_symptom(self._job, self._top)
        was_stopped = top.trigger and not top.sent_by_itself(top.trigger)
        if was_stopped or top.is_oom_victim or top.status_unknown:
            return self._holder
        failed = self._passed_on_by(top) if top.failed else self._hidden_by(top)
        if failed:
            return self._earlier_cause_of(failed).member
        if top.failed and self._top.process.is_interpreter:
            return self._earlier_cause_of(top).member
        well = [each for each in self._programs if each.member.is_step and not each.failed]
        trainers = [each.member for each in well if each.member.progress]
        if self._holder is self._top and self._top.process.is_interpreter and not trainers:
            return self._top
        holder = [each.member for each in well if each.member is self._holder]
        return (trainers or holder or [each.member for each in well] or [self._top])[-1]

    def _is_a_program(self, member: Member) -> bool:
        is_a_copy = not member.is_step and self._job.is_fork_or_spawned(member)
        return member.process.is_interpreter and not is_a_copy

    def _below(self, parent: Case) -> list[Case]:
        """The programs that it started, by itself or through shells and the like."""
        keys = {each.key for each in self._programs} | {parent.key}

        def nearest(case: Case) -> Member | None:
            return next((up for up in self._job.ancestors_of(case.member) if up.key in keys), None)

        return [each for each in self._programs if nearest(each) is parent.member]

    def _passed_on_by(self, parent: Case) -> Case | None:
        """The program whose failure has become the parent's."""
        is_python = parent.member.process.is_interpreter
        if is_python and (
            parent.member.progress or parent.member.heartbeat or parting_error(parent)
        ):
            return None  # it is the trainer
        ended = [
            each
            for each in self._below(parent)
            if each.exit_time <= parent.exit_time
            if not self._job.predates(each.member, parent.member)
        ]
        failed = [each for each in ended if each.failed or (each.status_unknown and each.raised)]
        open_ended = [each for each in failed if not each.was_survived and not self._retried(each)]
        own = [each for each in open_ended if not was_cleaned_up(each) or each.member.progress]
        last_first = sorted(own or open_ended, key=lambda each: -each.exit_time)
        matching = [each for each in last_first if passes_on(parent, each)]
        if is_python:
            # One that has not trained may have been a mere check, long before.
            matching = [
                each
                for each in matching
                if each.member.progress or parent.raised or self._ends_at_once(parent, each)
            ]
            # It may make any status or exception of its trainer's failure.
            matching += [
                each
                for each in last_first
                if each.member.progress
                if not parent.raised or 0 <= parent.raised.time - (each.time or 0) <= PROMPTLY
            ]
        else:  # as after `|| exit 1`
            matching = [each for each in matching if not self._is_beside(each)] or [
                each
                for each in last_first
                if each in own and not self._is_beside(each)
                if not says_nothing(each)
                or each.member.progress
                or parent.exit_time - each.exit_time <= _AT_ONCE
            ] or matching or [
                # Of runs side by side, the steps of one do not make up for another.
                each
                for each in failed
                if each.member.progress and not self._after(each) and not was_cleaned_up(each)
            ]  # fmt: skip
        child = next(iter(matching), None)
        return child and (self._passed_on_by(child) or child)

    def _ends_at_once(self, parent: Case, child: Case) -> bool:
        if self._job.frameworks:
            return parent.exit_time - child.exit_time <= _AT_ONCE + UNLOADING
        return child.member.is_step and parent.exit_time - child.exit_time <= _AT_ONCE

    def _hidden_by(self, parent: Case) -> Case | None:
        """The program whose failure a parent that has not failed hides, as `| tee` does."""
        for each in reversed(self._below(parent)):
            if not each.failed:
                if each.member.is_step and (hidden := self._hidden_by(each)):
                    return hidden
            elif not (each.was_survived or self._retried(each) or self._is_beside(each)):
                was_a_shell = self._job.predates(each.member, parent.member)
                if parent.member.process.is_interpreter and not was_a_shell:
                    # It will have seen the status.
                    counts = bool(each.member.progress and not parent.member.progress)
                else:
                    counts = bool(each.member.progress) or not was_cleaned_up(each)
                if counts and not self._was_meant_to_stop(each):
                    return self._passed_on_by(each) or each
        return None

    def _was_meant_to_stop(self, case: Case) -> bool:
        """Whether the script cut it short, and has its result from another program."""
        if any(up.process.program == "timeout" for up in self._job.ancestors_of(case.member)):
            is_stop = (case.trigger.number if case.trigger else case.exit_signal) == SIGTERM
            if is_stop and any(each.exit_code == 0 for each in self._after(case)):
                return True
        done = (each for each in self._programs if each.exit_code == 0 and each.member.progress)
        return was_cleaned_up(case) and any(each.exit_time <= case.exit_time for each in done)

    def _retried(self, case: Case) -> bool:
        return any(each.member.command == case.member.command for each in self._after(case))

    def _after(self, case: Case) -> list[Case]:
        """The steps that began once it had ended. A start is known only to a tick."""
        later = [
            each
            for each in self._programs[self._programs.index(case) + 1 :]
            if each.member.is_step
            and self._job.started_at(each.member) >= case.exit_time - SECOND // 50
        ]
        if self._top and self._job.predates(case.member, self._top):
            later.append(Case(self._job, self._top))
        return later

    def _is_beside(self, case: Case) -> bool:
        """Whether the script's real work was that of another program, or of a job within it."""
        job = self._job
        if job.ran_beside_hosted(case.member):
            return True
        if self._trained(case):
            return False
        others = [each for each in self._programs if each.member.is_step and each is not case]
        others = [each for each in others if not job.descends(case.member, each.member)]
        if any(map(self._trained, others)) or (job.hosted_at or 0) > case.exit_time:
            return True
        later = self._after(case)
        was_outlived = any(
            each.key.start >= case.key.start and each.exit_time - case.exit_time > _END_OF_INPUT
            for each in others
            if each not in later and not was_cleaned_up(each)
        )
        # What follows a kill may only clean up.
        return was_outlived or (bool(later) and not (case.exit_signal or case.is_oom_victim))

    def _trained(self, case: Case) -> bool:
        below = (each for each in self._programs if self._job.descends(each.member, case.member))
        return any(each.member.progress for each in (case, *below))

    def _earlier_cause_of(self, case: Case) -> Case:
        """A step that only misses what an earlier one should have made gives way to that."""
        if not (says_nothing(case) or lacks_a_file(case)) or case.member.progress:
            return case
        earlier = [
            each
            for each in self._programs
            if each.failed and not each.was_survived and each.exit_time <= case.exit_time
            if case.key in (later.key for later in self._after(each))
            if each.member.progress or (each.exit_signal and not was_cleaned_up(each))
            if each.member.command != case.member.command
        ]
        return earlier[-1] if earlier else case
