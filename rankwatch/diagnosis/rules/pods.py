"""Why Kubernetes stopped a container, and what to do about it."""

from rankwatch.diagnosis.case import Verdict
from rankwatch.model.clusters import Pod, PodEnding
from rankwatch.model.messages import join, msg
from rankwatch.model.text import gist, printable

_RESUME = msg("Make the job resume from a checkpoint.")
# What happened to the pod, and the advice.
_WORDS = {
    "pod.evicted": (
        msg("was evicted by the kubelet"),
        msg(
            "Raise the pod's request and limit for the resource that Kubernetes names, or use less."
        ),
    ),
    "pod.preempted": (
        msg("was preempted by a pod of higher priority"),
        msg("Make the job resume from a checkpoint, or give it a higher priorityClassName."),
    ),
    "pod.drained": (
        msg("was evicted when its node was drained"),
        join([_RESUME, msg("A PodDisruptionBudget makes a drain wait for the job.")]),
    ),
    "pod.evicted_by_request": (
        msg("was evicted on request, for example by an autoscaler or a descheduler"),
        join([_RESUME, msg("A PodDisruptionBudget blocks such requests.")]),
    ),
    "pod.tainted": (
        msg("was removed after its node got a NoExecute taint"),
        msg("Find the taint with kubectl describe node. If it is harmless, add a toleration."),
    ),
    "pod.node_shutdown": (msg("was stopped when its node shut down"), _RESUME),
    "pod.deadline": (
        msg("reached its deadline"),
        msg("Raise activeDeadlineSeconds, or save a checkpoint before the deadline."),
    ),
    "pod.probe_failed": (
        msg("failed a probe, so the kubelet stopped its container"),
        msg(
            "Raise the probe's timeoutSeconds or failureThreshold, or read the probe's error in "
            "kubectl describe pod."
        ),
    ),
    "pod.deleted": (
        msg("was deleted"),
        msg("Check the job's other pods: if no user deleted this pod, the job's controller did."),
    ),
}
_QUOTED = 200


def stopped_pod(pod: Pod, ending: PodEnding | None, verdict: Verdict) -> str:
    """Add the reason and the advice to the verdict, and return what happened to the process."""
    name = printable(pod.title)
    if not ending or ending.reason not in _WORDS:
        verdict.missing = [
            msg("Why the container was stopped: an eviction, a failed probe or a deletion.")
        ]
        where = f"-n {printable(pod.namespace)}" if pod.namespace else "-A"
        verdict.advice = [
            msg(
                "Look for the reason in kubectl get events {options}. Events are kept for about "
                "an hour.",
                options=where,
            )
        ]
        return msg("ended because Kubernetes stopped its container in pod {pod}", pod=name)
    what, advice = _WORDS[ending.reason]
    verdict.reason, verdict.advice = ending.reason, [advice]
    if ending.message:
        verdict.basis = [
            msg('Kubernetes: "{message}"', message=gist(ending.message, _QUOTED)),
            *verdict.basis,
        ]
    return msg("ended because pod {pod} {event}", pod=name, event=what)
