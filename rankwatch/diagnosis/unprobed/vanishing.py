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
_AT_THE_LIMIT = 0.99
_NEAR = 0.85
_ASK_THE_PLATFORM = (
    "Ask what ran it: `docker inspect` and `kubectl describe pod` say OOMKilled after an OOM "
    "kill, and `sacct` gives Slurm's reason."
)


def explain_vanishing(case: Case, cases: list[Case]) -> Verdict | None:
    """The largest rank stands for all, unless one had been seen to fail."""
    gone = [each for each in cases if _has_vanished(each)]
    if not case.job.watcher_killed or case not in gone:
        return None
    if any(each.failed for each in cases if each not in gone and each.attempt == case.job.attempt):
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
    if _was_about_to_fill(case, limit) and (kills or around.dies_together):
        proof = "its count of OOM kills has risen" if kills else "memory.oom.group is set on it"
        basis = f"When last seen, {held} and was growing; {proof}."
        shortage = Shortage("cgroup", False, basis, limit.limit, limit.path, limit.usage)
        verdict = explain_shortage_of_memory(
            case, shortage, f"{case.title} was killed, and rankwatch with it"
        )
        verdict.missing = ["The kill itself, and which process the kernel chose first."]
    elif limit.held >= _NEAR * limit.limit:
        verdict.basis.append(f"By then {held}, so an OOM kill is a likely reason.")
    return verdict


def _was_about_to_fill(case: Case, limit: CgroupReading) -> bool:
    history = case.job.cgroup_histories.get(limit.path, [])[-_RECENT_SAMPLES:]
    if len(history) < 2 or not limit.limit:
        return False
    rate = max(
        (history[-1].held - each.held) / max(history[-1].time - each.time, 1) * SECOND
        for each in history[:-1]
    )
    is_full = limit.held >= _AT_THE_LIMIT * limit.limit and bool(case.job.warnings)
    return is_full or limit.room <= rate * _SECONDS_UNSEEN


def _has_vanished(case: Case) -> bool:
    return bool(case.member.exit and case.member.exit.time is None)


def _size(case: Case) -> int:
    return case.member.memory.rss if case.member.memory else 0
