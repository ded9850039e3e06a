"""Pods and Slurm jobs in cgroups, why a pod was stopped, and what makes a node bad."""

from datetime import datetime, timedelta, timezone

import pytest

from rankwatch.fleet.bad_nodes import judge
from rankwatch.kubernetes.pods import ending_of, workload_of
from rankwatch.model.clusters import Container, SlurmStep, container_at, names_of, slurm_step_in
from rankwatch.model.fleet import FaultRow
from rankwatch.model.lookup import Caller

UID, ID = "470866ec-1f0a-4c3e-9d55-0123456789ab", "c0ffee42" * 8
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
SYSTEMD = f"/kubepods.slice/kubepods-burstable.slice/{SLICE}"
NOW = datetime(2026, 1, 29, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    "cgroup",
    [
        f"{SYSTEMD}/cri-containerd-{ID}.scope",
        f"{SYSTEMD}/crio-{ID}.scope/container",
        f"/kubepods/pod{UID}/{ID}",
        f"/kubepods/besteffort/pod{UID}/{ID}/made/kubepods/pod{'1' * 32}/{'2' * 64}",
        f"/system.slice/docker-{'d' * 64}.scope/kubelet.slice/kubelet-{SLICE}/docker-{ID}.scope",
        f"/../../{SLICE}/cri-containerd-{ID}.scope",
    ],
)
def test_pod_is_known_by_its_cgroup(cgroup):
    assert container_at(cgroup) == Container(UID, ID)


@pytest.mark.parametrize(
    "cgroup",
    [
        f"/user.slice/user-1000.slice/user@1000.service{SYSTEMD}/cri-containerd-{ID}.scope",
        f"/system.slice/delegated.service/kubepods/pod{UID}/{ID}",
        f"/machine.slice/libpod-{ID}.scope",
        "/",
        None,
    ],
)
def test_no_user_can_make_a_pods_cgroup(cgroup):
    assert container_at(cgroup) is None


@pytest.mark.parametrize(
    ("membership", "found"),
    [
        ("0::/system.slice/slurmstepd.scope/job_41/step_0/user/task_1\n", SlurmStep("41", "0")),
        ("0::/system.slice/n1_slurmstepd.scope/job_41/step_batch/user", SlurmStep("41", "batch")),
        ("5:memory:/\n4:freezer:/slurm_n1/uid_7/job_41/step_2\n0::/", SlurmStep("41", "2")),
        ("0::/user.slice/user@7.service/system.slice/slurmstepd.scope/job_41", None),
        ("0::/system.slice/slurmd.service", None),
    ],
)
def test_slurm_job_is_known_by_its_cgroup(membership, found):
    assert slurm_step_in(membership) == found


def test_variables_cannot_give_a_job_the_id_of_another():
    assert names_of("43", "0", "41_3", None, None) == ["41", "43.0", "41_3.0", "43", "41_3"]
    assert names_of("1234567890123456", None, "team-a/llama_", None, None) == []


def test_root_in_a_pod_is_not_root():
    in_pod, shipper = Caller(0, 1, 1, pod=1 << 40), Caller(61000, 1, 1, reads_node=True)
    assert [in_pod.may_see(owner) for owner in (0, 1000, 1 << 40)] == [False, False, True]
    assert shipper.may_see(1 << 40) and not shipper.may_watch(1000)


def pod(**metadata):
    return {"metadata": metadata, "spec": {}, "status": {}}


def at(seconds):
    return (NOW + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def test_outermost_workload_wins():
    labels = {"batch.kubernetes.io/job-name": "x-node-0", "jobset.sigs.k8s.io/jobset-name": "x"}
    assert vars(workload_of(pod(labels=labels))) == {"kind": "JobSet", "name": "x"}
    assert workload_of(pod(labels=None)) is None


def test_only_what_came_before_the_stop_explains_it():
    def reason(found, events=()):
        ending = ending_of(found, "trainer", NOW.timestamp(), events, is_cordoned=False)
        return ending and ending.reason

    def killing(seconds, container="trainer"):
        return {
            "reason": "Killing",
            "message": f"Container {container} failed liveness probe, will be restarted",
            "involvedObject": {"fieldPath": f"spec.containers{{{container}}}"},
            "lastTimestamp": at(seconds),
        }

    deleted_later = pod(deletionTimestamp=at(90), deletionGracePeriodSeconds=30)
    assert reason(pod(deletionTimestamp=at(30), deletionGracePeriodSeconds=30)) == "pod.deleted"
    assert reason(deleted_later) is None
    assert reason(deleted_later, [killing(-1)]) == "pod.probe_failed"
    assert reason(pod(), [killing(-600), killing(60), killing(0, "sidecar")]) is None
    unhealthy = killing(-1) | {"reason": "Unhealthy", "message": "Liveness probe failed: "}
    assert reason(pod(), [unhealthy]) is None
    assert reason(pod() | {"status": {"phase": "Failed"}}, [unhealthy]) == "pod.probe_failed"
    evicted = pod() | {"status": {"phase": "Failed", "reason": "Evicted"}}
    assert reason(evicted, [unhealthy]) == "pod.evicted"
    asked = {"reason": "EvictionByEvictionAPI", "status": "True", "lastTransitionTime": at(-1)}
    assert reason(pod() | {"status": {"conditions": [asked]}}) == "pod.evicted_by_request"


def faults(*owners, hours_apart=3, **more):
    times = (NOW - timedelta(hours=hours_apart * number) for number in range(len(owners), 0, -1))
    return [
        FaultRow(time.isoformat(), "job", owner, "gpu.xid_79", "", "GPU-1", **more)
        for time, owner in zip(times, owners, strict=True)
    ]


@pytest.mark.parametrize(
    ("its", "jobs", "state"),
    [
        (faults("alice", "bob"), [5, 5], "bad"),
        (faults("alice", "bob", "carol"), [5000, 10], "bad"),  # it has just broken
        (faults(*"abcdefghijklmnop", hours_apart=40), [500, 18], "bad"),
        (faults("alice", "bob", hours_apart=100), [500, 18], "suspect"),
        (faults(*["alice"] * 50), [50, 8], "suspect"),
        (faults("alice", "bob", "carol", hours_apart=0.001), [3, 3], "suspect"),  # one incident
        (faults("alice", "bob", follows_the_program=True), [2, 2], "ok"),
        ([], [0, 0], "ok"),
    ],
)
def test_bad_node(its, jobs, state):
    assert judge("gpu01", its, jobs, NOW, is_silent=False).state == state
