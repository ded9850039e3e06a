"""What a silence amounts to: a warning while the job lives, its root cause if it then fails."""

from rankwatch.diagnosis import timeline
from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.hangs.after_error import last_error_of
from rankwatch.diagnosis.hangs.classify import Hang, find_hang
from rankwatch.diagnosis.hangs.messages import Wording
from rankwatch.diagnosis.hangs.timeouts import STUCK_AT_EXIT, waited_to_meet
from rankwatch.diagnosis.raised import could_not_reach_a_peer, says_nothing
from rankwatch.diagnosis.rules.gpu import explain_incident, standing_incident
from rankwatch.diagnosis.symptoms import PROMPTLY
from rankwatch.model.causes import CAUSES, cause_info
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.heartbeats import Silence
from rankwatch.model.messages import join, msg
from rankwatch.model.process import SECOND
from rankwatch.model.report import Stall
from rankwatch.model.text import duration, headline, timestamp

_A_WAIT = SECOND // 2
STOPS = tuple(cause for cause, info in CAUSES.items() if info.family == "stop")


def weigh_silence(
    job: JobEvidence, attempt: int, cases: list[Case], first: Case | None
) -> Stall | None:
    """`first` is the attempt's first failure. Where a hang led to that, the cases are changed."""
    silence = job.silences[attempt]
    ranks = [each for each in cases if each.member.role == "rank" and each.attempt == attempt]
    if not first:
        has_moved_on = (
            job.rhythm and job.rhythm.last > (silence.frozen_at or silence.since) + SECOND
        )
        if job.ranks_are_dead or attempt != job.attempt or not silence.is_overdue or has_moved_on:
            return None
        hang = find_hang(ranks, silence)
        return _live(job, hang, silence) if hang else None

    assert first.verdict
    timed_out = _gave_up(first.verdict) and any(
        each.verdict
        and (each.verdict.cause == "collective_timeout" or waited_to_meet(each))
        and (each.time or 0) - (first.time or 0) <= PROMPTLY
        for each in ranks
    )
    may_have_waited = says_nothing(first) and silence.end - silence.since >= _A_WAIT
    if (first.time or 0) < silence.since or not (
        timed_out or silence.is_overdue or may_have_waited
    ):
        return None
    hang = find_hang(ranks, silence)
    if not hang:
        return None
    if first.verdict.reason == STUCK_AT_EXIT and not any(each.op for each in hang.waiting):
        return None
    if waited_to_meet(first) and hang.kind in ("transport", "uncounted"):  # it was in no collective
        return None
    # Whatever it made of the error, the counts show that it had entered a call and a peer had not.
    timed_out |= may_have_waited and any(
        each.case is first and each.ahead_of for each in hang.waiting
    )
    if not timed_out and not silence.is_overdue:
        return None
    gave_up = _gave_up(first.verdict) and any(each.case is first for each in hang.waiting)
    ended_a_hang = not hang.excuse and (gave_up or _was_stopped(first.verdict))
    if not timed_out and not ended_a_hang:
        return None
    verdict, lead = _explain(hang, silence, over=True)
    stall = _stall(job, hang, silence, verdict)
    if hang.kind in ("rendezvous", "elsewhere") and could_not_reach_a_peer(first):
        # Its own error tells more than the wait.
        first.verdict.basis += [verdict.summary] * (hang.kind == "rendezvous")
    elif hang.kind != "elsewhere" or verdict.cause == "gpu_fault":
        _make_root(lead, verdict, hang, silence, first, cases)
    elif timed_out:
        first.verdict.advice, first.verdict.basis = verdict.advice, verdict.basis
        first.verdict.missing = [msg("Which rank never arrived: it is on another node.")]
    else:
        first.verdict.basis.append(verdict.summary)
    return stall


def _was_stopped(verdict: Verdict) -> bool:
    """One of the two ways in which a hang ends. Any other cause is one in its own right."""
    return verdict.cause in STOPS or verdict.cause == "unknown"


def _gave_up(verdict: Verdict) -> bool:
    """The other way: the process ended by itself, as one does that has waited in vain."""
    return cause_info(verdict.cause).may_hide_another and not _was_stopped(verdict)


def _live(job: JobEvidence, hang: Hang, silence: Silence) -> Stall:
    for each in [*hang.culprits, *hang.waiting]:
        each.case.stood_at = each.view.stacks
    verdict, _ = _explain(hang, silence, over=False)
    for each in hang.culprits[:1]:
        if error := last_error_of(each.case, silence.since):
            last = msg("Its last error: {error}", error=headline(error.type, error.message))
            verdict.summary = join([verdict.summary, last])
    stall = _stall(job, hang, silence, verdict)
    return stall.replace(cause=None) if hang.excuse and verdict.cause != "gpu_fault" else stall


def _explain(hang: Hang, silence: Silence, over: bool) -> tuple[Verdict, Case]:
    """Also the rank that stands for it."""
    everyone = [*hang.culprits, *hang.waiting]
    is_at_work = hang.excuse and any(each.view.working for each in hang.culprits)
    for each in () if is_at_work else everyone:
        if incident := standing_incident(each.case, silence.end):
            hang.culprits, hang.waiting = (
                [each],
                [other for other in everyone if other is not each],
            )
            verdict = explain_incident(each.case, incident)
            verdict.basis.append(msg("The job has entered no collective since the GPU error."))
            return verdict, each.case
    lead = (
        hang.culprits[0]
        if hang.culprits
        else min(everyone, key=lambda each: each.case.time or 1 << 63)
    )
    return Wording(hang, silence, over).verdict(), lead.case


def _began(hang: Hang, silence: Silence) -> int:
    """Before the first step, a job can be at work for long without a collective."""
    if not silence.starting or hang.excuse:
        return silence.since
    views = [each.view for each in hang.culprits or hang.waiting]
    return max([silence.since, *(each.progressed for each in views if not each.progressing)])


def _stall(job: JobEvidence, hang: Hang, silence: Silence, verdict: Verdict) -> Stall:
    began = _began(hang, silence)
    return Stall(
        since=timestamp(began + job.node.clock_offset),
        seconds=round((silence.end - began) / SECOND, 3),
        cause=verdict.cause,
        reason=verdict.reason,
        confidence=verdict.confidence,
        summary=verdict.summary,
        ranks=[each.rank for each in hang.culprits],
        waiting=[each.rank for each in hang.waiting],
        advice=verdict.advice,
        basis=verdict.basis,
        missing=verdict.missing,
        links=silence.network.links if silence.network else [],
    )


def _make_root(
    lead: Case,
    verdict: Verdict,
    hang: Hang,
    silence: Silence,
    first: Case,
    cases: list[Case],
) -> None:
    assert first.verdict
    ended = first.time or 0
    lead.ended_at = lead.time or first.time
    timeline.put_ahead_of(first, [(lead, _began(hang, silence))])
    lasted = duration((ended - (lead.time or 0)) / SECOND)
    if lead is first:
        verdict.basis.append(
            msg("After {duration}: {summary}", duration=lasted, summary=first.verdict.summary)
        )
    stopped = _was_stopped(first.verdict) and lead is not first
    for each in cases:
        if each is not lead and (each is first or (each.follows is first and not stopped)):
            each.follows = lead
    for position in [*hang.culprits, *hang.waiting]:
        if position.case is lead or not position.case.raised:
            position.case.stood_at = position.view.stacks
    if lead.raised and hang.culprits and hang.kind != "mismatch":
        lead.raised = None  # it woke up to find its peers gone
    lead.verdict, lead.follows, lead.failed = verdict, None, True
