"""Tells the daemon what Kubernetes knows of each job's pod, and posts verdicts as Events."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from rankwatch.client.node import NodeClient
from rankwatch.kubernetes.api import Api, Object, Refused
from rankwatch.kubernetes.pods import ending_of, workload_of
from rankwatch.model.causes import cause_info
from rankwatch.model.clusters import Pod, PodEnding
from rankwatch.model.errors import NotFound, RankwatchError
from rankwatch.model.identity import digest
from rankwatch.model.nodes import NodeReport
from rankwatch.model.report import Report
from rankwatch.model.requests import RECENT, DescribePod
from rankwatch.model.text import printable, seconds_of

# A pod's object can go before the verdict on its job has come.
_KEEP_DELETED = 600.0
# The kubelet says why it evicted a pod only once all of it has stopped.
_WAIT_FOR_A_REASON = 45.0
# Kubernetes keeps an Event for an hour by default, so older failures are not posted again.
_OLDEST_POSTED = 1800.0
_RETRY = 2.0
_IDLE_WAIT = 60.0
_MESSAGE_BYTES = 1000


class PodWatch:
    """The pods of one node, and those that were deleted a short while ago."""

    def __init__(self, api: Api, node: str, warn: Callable[[str], None]) -> None:
        self.is_loaded = threading.Event()
        self._api, self._selector, self._warn = api, f"spec.nodeName={node}", warn
        self._pods: dict[str, Object] = {}
        self._deleted: dict[str, float] = {}
        threading.Thread(target=self._run, daemon=True).start()

    def get(self, uid: str) -> Object | None:
        return self._pods.get(uid)

    def _run(self) -> None:
        problem = None
        while True:
            try:
                self._follow()
                problem = None
            except (RankwatchError, ValueError) as error:
                if str(error) != problem:
                    self._warn(problem := str(error))
            time.sleep(_RETRY)

    def _follow(self) -> None:
        # From the API server's cache, since every node asks.
        listed = self._api.call("GET", "pods", fieldSelector=self._selector, resourceVersion="0")
        pods = {pod["metadata"]["uid"]: pod for pod in listed["items"]}
        self._deleted = {
            uid: self._deleted.get(uid, time.monotonic()) for uid in self._pods.keys() - pods.keys()
        }
        recent = [uid for uid, at in self._deleted.items() if time.monotonic() - at < _KEEP_DELETED]
        self._pods = {uid: self._pods[uid] for uid in recent} | pods
        self.is_loaded.set()
        version = listed["metadata"]["resourceVersion"]
        for kind, pod in self._api.watch(
            "pods", fieldSelector=self._selector, resourceVersion=version
        ):
            if kind == "ERROR":
                return
            # The last versions no longer say when the deletion was asked for.
            earlier = self._pods.get(pod["metadata"]["uid"], pod)["metadata"]
            for key in earlier.keys() & {"deletionTimestamp", "deletionGracePeriodSeconds"}:
                pod["metadata"][key] = earlier[key]
            self._pods[pod["metadata"]["uid"]] = pod


class Agent:
    def __init__(self, api: Api, node: str, warn: Callable[[str], None]) -> None:
        self._api, self._node, self._warn = api, node, warn
        self._daemon = NodeClient()
        self._pods = PodWatch(api, node, warn)
        self._pending: dict[str, tuple[NodeReport, float]] = {}  # and since when it has ended
        self._posted: dict[str, None] = {}

    def run(self) -> NoReturn:
        self._pods.is_loaded.wait()
        cursor, problem = RECENT, None
        while True:
            try:
                page = self._daemon.changes(cursor, wait=_RETRY if self._pending else _IDLE_WAIT)
                for part in [change.part for change in page.changes if change.part.job.pod]:
                    self._pending[part.job.id] = part, time.monotonic()
                cursor = page.cursor
                for job, (part, since) in list(self._pending.items()):
                    if self._handle(part, time.monotonic() - since > _WAIT_FOR_A_REASON):
                        del self._pending[job]
                problem = None
            except RankwatchError as error:
                if str(error) != problem:
                    self._warn(f"{error}; trying again")
                problem = str(error)
                time.sleep(_RETRY)

    def _handle(self, part: NodeReport, is_overdue: bool) -> bool:
        """Return whether nothing more is to be done until the job changes."""
        assert part.job.pod
        if not (found := self._pods.get(part.job.pod.uid)):
            return is_overdue or _age(part.job.started) > _WAIT_FOR_A_REASON
        metadata = found["metadata"]
        pod = part.job.pod.replace(namespace=metadata["namespace"], name=metadata["name"])
        root = next((brief for brief in part.briefs if brief.id == part.root_cause), None)
        stopped = root.time if root and root.cause == "container_stop" and not root.reason else None
        ending = self._ending(found, pod, stopped) if stopped else None
        with contextlib.suppress(NotFound):  # it has turned out to be no job
            if ending or (pod, workload_of(found)) != (part.job.pod, part.job.workload):
                self._daemon.describe_pod(DescribePod(part.job.id, pod, workload_of(found), ending))
            if stopped and not ending and not is_overdue:
                return False
            # A launcher that lives on may yet restart the ranks, so that waits for the settling.
            if root or part.job.stall:
                wait = 0 if part.final or not root else 2 * _RETRY
                self._post(pod, self._daemon.why(job=part.job.id, wait=wait))
        return True

    def _ending(self, found: Object, pod: Pod, stopped: str) -> PodEnding | None:
        selector = f"involvedObject.uid={pod.uid}"
        events = self._api.call(
            "GET", "namespaces", pod.namespace or "", "events", fieldSelector=selector
        )
        node = self._api.call("GET", "nodes", self._node)
        moment = seconds_of(stopped)
        is_cordoned = bool(node["spec"].get("unschedulable"))
        return ending_of(found, pod.container, moment, events["items"], is_cordoned)

    def _post(self, pod: Pod, report: Report) -> None:
        event = event_for(pod, report, self._node)
        if not event or event["metadata"]["name"] in self._posted:
            return
        try:
            self._api.call("POST", "namespaces", pod.namespace or "", "events", body=event)
        except Refused as refusal:
            # It is there already, or its namespace is going away.
            if refusal.status >= 500 or refusal.status in (401, 429):
                raise
            if refusal.status != 409:
                self._warn(f"cannot post an Event on pod {pod.title}: {refusal}")
        self._posted = dict.fromkeys([*list(self._posted)[-1000:], event["metadata"]["name"]])


def event_for(pod: Pod, report: Report, node: str) -> Object | None:
    """Return the Event for a recent verdict. The same verdict always gets the same name."""
    root, stall = report.root_cause, report.job.stall
    verdict, when = root or stall, root.time if root else stall.since if stall else None
    if not verdict or _age(when) > _OLDEST_POSTED:
        return None
    told = digest(report.job.id, root.id if root else when, verdict.cause, verdict.reason)
    more = (
        f" More: rankwatch why --job {report.job.names[-1] if report.job.names else report.job.id}"
    )
    text = printable(" ".join([verdict.summary, *verdict.advice[:1]])).encode()
    text = text[: _MESSAGE_BYTES - len(more)]
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    subject = {"apiVersion": "v1", "kind": "Pod", "uid": pod.uid}
    is_effect = cause_info(verdict.cause).lacked_a_peer
    return {
        "metadata": {"name": f"{(pod.name or '')[:200].rstrip('.-')}.{told}"},
        "involvedObject": subject | {"namespace": pod.namespace, "name": pod.name},
        "type": "Warning",
        "reason": "RankStalled" if not root else "RankLostPeer" if is_effect else "RankFailed",
        "message": text.decode(errors="ignore") + more,
        "source": {"component": "rankwatch", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def _age(moment: str | None) -> float:
    return time.time() - seconds_of(moment) if moment else 0.0
