"""A job that is gone, and whose watcher was killed before it could record how."""

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.memory.kills import explain_shortage_of_memory
from rankwatch.diagnosis.memory.shortage import Shortage
from rankwatch.model.memory import CgroupReading
from rankwatch.model.process import SECOND
from rankwatch.model.text import name_cgroup, size

# With its limit near, a job is saved twice a second; a full cgroup slows that down.
_SECONDS_UNSEEN = 3
_RECENT_SAMPLES = 10
_NO_ROOM = 0.005
_NEAR = 0.85
_ASK_THE_PLATFORM = (
    "Ask what ran it: `docker inspect` and `kubectl describe pod` say OOMKilled after an OOM "
    "kill, and `sacct` gives Slurm's reason."
)


def explain_vanishing(case: Case, cases: list[Case]) -> Verdict | None:
    """The largest rank stands for all, unless one had been seen to fail."""
    if not case.job.watcher_killed or not _has_vanished(case):
        return None
    gone = [each for each in cases if _has_vanished(each)]
    seen = (each for each in cases if not _has_vanished(each))
    if any(each.failed for each in seen if each.attempt == case.job.attempt):
        return None
    lead = max(gone, key=lambda each: (each.member.role == "rank", _size(each)))
    if lead.member.role != "rank":
        return None
    lead.time = lead.member.memory.time if lead.member.memory else None
    verdict = _of_the_lead(lead)
    if case is lead:
        return verdict
    case.follows = lead
    return Verdict(verdict.cause, verdict.confidence, f"{case.title} went with {lead.short_name}.")


def _of_the_lead(case: Case) -> Verdict:
    around, loss = case.member.surroundings, case.job.watcher_killed
    limit = around.tightest if around else None
    kills = loss.oom_kills if loss else None
    verdict = Verdict(
        "unknown",
        "unknown",
        f"{case.title} is gone, and rankwatch was killed before it could see how.",
        advice=[_ASK_THE_PLATFORM],
        basis=["This is the last that was saved of it. It may have run on after that."],
        missing=["Its exit status."],
    )
    if kills == 0:
        verdict.ruled_out = ["An OOM kill by the kernel: its cgroup's count of them did not rise."]
    if not around or not limit or not limit.limit or kills == 0:
        return verdict
    held = f"{name_cgroup(limit.path)} held {size(limit.held)} of {size(limit.limit)}"
    is_near = limit.held >= _NEAR * limit.limit
    if (kills and is_near) or (around.dies_together and _was_about_to_fill(case, limit)):
        proof = (
            "; its count of OOM kills has risen"
            if kills
            else " and was growing, and memory.oom.group is set on it"
        )
        basis = f"When last seen, {held}{proof}."
        shortage = Shortage("cgroup", False, basis, limit.limit, limit.path, limit.usage)
        verdict = explain_shortage_of_memory(
            case, shortage, f"{case.title} was killed, and rankwatch with it"
        )
        verdict.missing = ["The kill itself, and which process the kernel chose first."]
    elif kills:
        verdict.basis.append(f"By then {held}, and it has had an OOM kill since.")
    elif is_near:
        verdict.basis.append(f"By then {held}, so an OOM kill is a likely reason.")
    return verdict


def _was_about_to_fill(case: Case, limit: CgroupReading) -> bool:
    """A start-up is as steep, and levels off. So the growth has to have earned a warning."""
    history = case.job.cgroup_histories.get(limit.path, [])[-_RECENT_SAMPLES:]
    if len(history) < 2 or not limit.limit or not case.job.warnings:
        return False
    first, last = history[0], history[-1]
    rate = (last.held - first.held) / max(last.time - first.time, 1) * SECOND
    return (
        limit.held >= _NEAR * limit.limit
        and rate > 0
        and (limit.room <= max(rate * _SECONDS_UNSEEN, _NO_ROOM * limit.limit))
    )


def _has_vanished(case: Case) -> bool:
    return bool(case.member.exit and case.member.exit.time is None)


def _size(case: Case) -> int:
    return case.member.memory.rss if case.member.memory else 0
