"""What this machine says for or against an OOM kill, when nothing names the process."""

from rankwatch.diagnosis.case import Verdict
from rankwatch.diagnosis.logs import kernel
from rankwatch.diagnosis.logs.blame import Failure
from rankwatch.diagnosis.logs.clock import same_host
from rankwatch.diagnosis.logs.kills import USE_LESS
from rankwatch.model.logs import OomCounter, Traces
from rankwatch.model.text import size

_OTHER_SENDERS = "earlyoom, systemd-oomd, the scheduler and other users"
_MARGIN = 600  # seconds by which the kernel log must reach back past the death


def weigh_unexplained_kill(failure: Failure, traces: Traces, verdict: Verdict) -> None:
    """The cause stays unknown, whatever is found."""
    here = same_host(failure.host, traces.host)
    words = f"Killed process {failure.root.pid or ''}".strip()
    host = failure.host if here is False else "the host that it ran on"
    verdict.advice = [
        f"The usual sender is the OOM killer: search sudo dmesg -T on {host} for '{words}'. "
        f"With nothing there, check {_OTHER_SENDERS}."
    ]
    others = failure.episode.of_kind("oom_kill")
    others += kernel.nearby(failure, traces, "oom_kill") if failure.stamp else []
    when = min(failure.stamp.local, failure.stamp.utc) if failure.stamp else failure.log.modified
    if others:
        verdict.basis.append(
            f"The kernel OOM-killed {others[-1].facts.get('name')} (pid {others[-1].pid}), but "
            "nothing ties that pid to this job. A container's pids differ from the kernel's."
        )
        verdict.advice = [f"If that was this job, it is memory. {USE_LESS}."]
    elif here is False:
        return
    elif when is not None and when < traces.booted:
        if here:
            verdict.advice = [f"It has restarted since: search journalctl -k -b -1 for '{words}'."]
    elif proof := _no_oom_kill(failure, traces, when):
        if here and failure.stamp:
            verdict.ruled_out.insert(0, f"An OOM kill by the kernel: {traces.host} {proof}.")
            verdict.advice = [f"Check {_OTHER_SENDERS}."]
        else:
            verdict.basis.append(f"If it ran here, it was no OOM kill: {traces.host} {proof}.")
    elif traces.counter:
        _weigh_counter(traces.counter, verdict)


def _no_oom_kill(failure: Failure, traces: Traces, when: float | None) -> str | None:
    if traces.node_oom_kills == 0:
        return "has had none since it booted"
    since = traces.kernel_log_since
    covered = failure.stamp and when and since and since < when - _MARGIN
    return "logged none around that time" if covered else None


def _weigh_counter(counter: OomCounter, verdict: Verdict) -> None:
    if not counter.kills:
        verdict.basis.append("If it ran in the cgroup that you are in, it was no OOM kill.")
        return
    limit = f" (limit {size(counter.limit)})" if counter.limit else ""
    kills = "1 OOM kill" if counter.kills == 1 else f"{counter.kills} OOM kills"
    verdict.summary = verdict.summary.partition(";")[0] + "; it may have been an OOM kill."
    verdict.basis.append(
        f"The cgroup that you are in{limit} has had {kills}. That count has no pid or time."
    )
    verdict.advice = [f"If the count rises with each such death, it is memory. {USE_LESS}."]
