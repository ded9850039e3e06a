"""Reads from Kubernetes' objects what a pod is part of, and why its container was stopped."""

from datetime import datetime

from rankwatch.kubernetes.api import Object
from rankwatch.model.clusters import PodEnding, Workload

# The outermost first. Kubeflow Trainer makes a JobSet with the name of its TrainJob.
_WORKLOAD_LABELS = {
    "training.kubeflow.org/job-name": "Kubeflow job",
    "jobset.sigs.k8s.io/jobset-name": "JobSet",
    "volcano.sh/job-name": "Volcano job",
    "ray.io/cluster": "RayCluster",
    "leaderworkerset.sigs.k8s.io/name": "LeaderWorkerSet",
    "batch.kubernetes.io/job-name": "Job",
    "job-name": "Job",
}
# By the reason of the condition DisruptionTarget.
_DISRUPTIONS = {
    "PreemptionByScheduler": "pod.preempted",
    "PreemptionByKubeScheduler": "pod.preempted",
    "EvictionByEvictionAPI": "pod.evicted_by_request",
    "DeletionByTaintManager": "pod.tainted",
}
# By status.reason, which the kubelet sets once it has stopped the pod.
_BY_THE_KUBELET = {
    "Evicted": "pod.evicted",
    "Preempting": "pod.preempted",
    "Terminated": "pod.node_shutdown",
    "DeadlineExceeded": "pod.deadline",
}
_RESTARTING = ("failed liveness probe", "failed startup probe")
_PROBES = ("Liveness probe failed", "Startup probe failed")
# Kubernetes' times are in whole seconds, and of other machines' clocks.
_SLACK = 5.0


def workload_of(pod: Object) -> Workload | None:
    labels = pod["metadata"].get("labels") or {}
    named = (Workload(kind, labels[key]) for key, kind in _WORKLOAD_LABELS.items() if key in labels)
    return next(named, None)


def ending_of(
    pod: Object, container: str | None, stopped: float, events: list[Object], is_cordoned: bool
) -> PodEnding | None:
    """Return why the container was stopped at that time. What came only later did not do it."""
    status, metadata = pod.get("status") or {}, pod["metadata"]
    grace = pod["spec"].get("terminationGracePeriodSeconds", 30)

    def led_to_it(time: str | None, early: float = 0) -> bool:
        return bool(time) and _seconds(time or "") - early <= stopped + _SLACK

    def probe_failure(reason: str, words: tuple[str, ...]) -> PodEnding | None:
        for event in events:
            message, time = event.get("message", ""), event.get("lastTimestamp")
            is_its = event["involvedObject"].get("fieldPath", "").endswith(f"{{{container}}}")
            is_probe = event.get("reason") == reason and any(each in message for each in words)
            is_recent = led_to_it(time) and stopped - _seconds(time or "") <= grace + 2 * _SLACK
            if is_its and is_probe and is_recent:
                return PodEnding("pod.probe_failed", message)
        return None

    if restarted := probe_failure("Killing", _RESTARTING):
        return restarted
    if status.get("reason") in _BY_THE_KUBELET and _was_last_stop(status, container, stopped):
        return PodEnding(_BY_THE_KUBELET[status["reason"]], status.get("message", ""))
    for condition in status.get("conditions") or []:
        reason = _DISRUPTIONS.get(condition.get("reason", ""))
        if (
            reason
            and condition["status"] == "True"
            and led_to_it(condition.get("lastTransitionTime"))
        ):
            is_drain = reason == "pod.evicted_by_request" and is_cordoned
            return PodEnding("pod.drained" if is_drain else reason, condition.get("message", ""))
    # That time is the end of the grace period, which the kubelet shortens once all has stopped.
    if led_to_it(
        metadata.get("deletionTimestamp"), metadata.get("deletionGracePeriodSeconds") or 0
    ):
        return PodEnding("pod.deleted", "")
    # Of a pod that it does not restart, the kubelet only says that it stops it. Any other reason
    # is known by the time that the pod has ended.
    has_ended = status.get("phase") in ("Failed", "Succeeded")
    return probe_failure("Unhealthy", _PROBES) if has_ended else None


def _was_last_stop(status: Object, container: str | None, stopped: float) -> bool:
    """Whether the container did not start again afterwards."""
    for each in status.get("containerStatuses") or []:
        for state in (each.get("state") or {}).values() if each["name"] == container else ():
            if state.get("startedAt") and _seconds(state["startedAt"]) > stopped:
                return False
    return True


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time.replace("Z", "+00:00")).timestamp()
