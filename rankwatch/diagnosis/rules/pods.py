"""Why Kubernetes stopped a container, and what to do about it."""

from rankwatch.diagnosis.case import Verdict
from rankwatch.model.clusters import Pod, PodEnding
from rankwatch.model.text import gist, printable

_RESUME = "Have the job resume from a checkpoint"
# What happened to the pod, and the advice.
_WORDS = {
    "pod.evicted": (
        "was evicted by the kubelet",
        "Raise the pod's request and limit for the resource that Kubernetes names, or use less.",
    ),
    "pod.preempted": (
        "was preempted by a pod of higher priority",
        f"{_RESUME}, or give it a higher priorityClassName.",
    ),
    "pod.drained": (
        "was evicted as its node was drained",
        f"{_RESUME}. A PodDisruptionBudget makes a drain wait for it.",
    ),
    "pod.evicted_by_request": (
        "was evicted on request, as by an autoscaler or a descheduler",
        f"{_RESUME}. A PodDisruptionBudget keeps such requests off.",
    ),
    "pod.tainted": (
        "was removed because its node got a NoExecute taint",
        "kubectl describe node shows the taint. If it is harmless, add a toleration.",
    ),
    "pod.node_shutdown": ("was stopped as its node shut down", f"{_RESUME}."),
    "pod.deadline": ("reached its deadline", "Raise activeDeadlineSeconds, or save in time."),
    "pod.probe_failed": (
        "failed a probe, so the kubelet stopped its container",
        "Raise the probe's timeoutSeconds or failureThreshold, or see why it did not pass.",
    ),
    "pod.deleted": (
        "was deleted",
        "If nobody deleted it, its job's controller did: look at the job's other pods.",
    ),
}
_QUOTED = 200


def stopped_pod(pod: Pod, ending: PodEnding | None, verdict: Verdict) -> str:
    """Add the reason and the advice to the verdict, and return what happened to the process."""
    name = printable(pod.title)
    if not ending or ending.reason not in _WORDS:
        verdict.missing = ["Why: an eviction, a failed probe or a deletion."]
        where = f"-n {printable(pod.namespace)}" if pod.namespace else "-A"
        verdict.advice = [f"kubectl get events {where} says why, for about an hour."]
        return f"ended because Kubernetes stopped its container in pod {name}"
    what, advice = _WORDS[ending.reason]
    verdict.reason, verdict.advice = ending.reason, [advice]
    if ending.message:
        verdict.basis = [f'Kubernetes: "{gist(ending.message, _QUOTED)}"', *verdict.basis]
    return f"ended because pod {name} {what}"
