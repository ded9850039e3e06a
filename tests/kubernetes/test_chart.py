"""The Helm chart on a real Kubernetes, with the package's image and a fleet."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from support.fleet import Fleet
from support.guides import blocks
from support.kubernetes import DATABASE, FILES, IMAGE, NODE, PYTHON, Kubernetes, pod_object
from support.machine import Host
from support.reports import MIB, functions, one_screen, rank, root_cause
from support.requirements import unavailable
from support.waiting import wait_until

pytestmark = [pytest.mark.timeout(900, func_only=True), pytest.mark.xdist_group("kubernetes")]
JOBSET = "jobset.sigs.k8s.io/jobset-name"
LONE = [PYTHON, f"{FILES}/jobs/launch.py", 1, PYTHON, f"{FILES}/jobs/rank.py"]


@pytest.fixture(scope="module")
def cluster(wheel, postgres):
    if os.geteuid() != 0 or not shutil.which("qemu-system-x86_64"):
        unavailable("the guest needs root and QEMU")
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as folder:
        host = Host(Path(folder))
        cluster = Kubernetes(host, wheel)
        cluster.fleet = Fleet(host, postgres)
        try:
            cluster.start()
            cluster.node.forward(f"{DATABASE}:5432", postgres.port)
            url = postgres.url("chart", "rankwatch_any_node", address=DATABASE)
            secret = ["generic", "rankwatch-fleet", f"--from-literal=RANKWATCH_FLEET_URL={url}"]
            cluster.kubectl("create", "secret", *secret, "-n", "kube-system")
            cluster.install_chart("fleet.enabled=true", "settings.fleet_seconds=60")
            for name in ("team-a", "team-b"):
                cluster.add_namespace(name)
            yield cluster
        finally:
            cluster.node.stop()
            host.clean_up()


@pytest.fixture(autouse=True)
def no_errors_and_no_restarts(cluster):
    yield
    log = cluster.log("kube-system/rankwatch-*")
    assert "Traceback" not in log, log
    restarts = "-ojsonpath={.items[*].status.containerStatuses[*].restartCount}"
    assert cluster.kubectl("get", "pods", "-n", "kube-system", restarts) == "0 0 0", log


def started(cluster, title):
    """Returns the node's pid of the pod's rank, once that runs."""
    ready = wait_until(lambda: re.search('.*"ready".*', cluster.log(title)), f"{title} to start")
    number = json.loads(ready[0])["rank"]

    def pid():
        asked = cluster.node.run("rankwatch", "why", "--job", title, "--json", check=False)
        report = json.loads(asked.stdout) if asked.returncode == 0 else {"findings": []}
        own = {each["rank"]: each["pid"] for each in report["findings"] if each["role"] == "rank"}
        return own.get(number)

    return wait_until(pid, f"the job of pod {title} to be known")


def verdict_on(cluster, title):
    return wait_until(lambda: cluster.verdicts(title), f"an Event on pod {title}")[-1]


def reader(cluster, namespace):
    return cluster.fleet.as_role(f"reader-of-{namespace}", "rankwatch_reader", f"ns:{namespace}")


def test_oom_kill_in_a_job_of_two_pods_that_are_deleted(cluster):
    def pod(number, master):
        launcher = [PYTHON, f"{FILES}/jobs/launch_node.py", number, 2, 1, f"{master}:29500"]
        return pod_object(
            f"team-a/llama-{number}", *launcher, PYTHON, f"{FILES}/jobs/rank.py", "allocate",
            labels={JOBSET: "llama"}, container={"resources": {"limits": {"memory": "200Mi"}}},
            hostNetwork=True,
        )  # fmt: skip

    cluster.create(pod(0, "127.0.0.1"))
    wait_until(lambda: '"launched"' in cluster.log("team-a/llama-0"), "the first pod to listen")
    cluster.create(pod(1, "127.0.0.1"))
    victim = started(cluster, "team-a/llama-1")
    cluster.node.run("kill", "-USR1", victim)

    event = verdict_on(cluster, "team-a/llama-1")
    said = "pod team-a/llama-1 ran out of memory (OOM) at its limit of 200 MiB"
    assert (event["reason"], event["type"]) == ("RankFailed", "Warning") and said in event[
        "message"
    ]
    assert said in cluster.kubectl("describe", "pod", "-n", "team-a", "llama-1")
    assert verdict_on(cluster, "team-a/llama-0")["reason"] == "RankLostPeer"
    cluster.kubectl("delete", "pods", "-n", "team-a", "llama-0", "llama-1")

    own = reader(cluster, "team-a")

    def from_the_fleet():
        asked = cluster.fleet.run(
            "rankwatch", "why", "--job", "team-a/llama", "--json", env=own, check=False
        )
        report = asked.returncode == 0 and json.loads(asked.stdout)
        return report and report["final"] and not report["missing_ranks"] and report

    for report in (
        wait_until(from_the_fleet, "both parts"),
        cluster.node.ask("why", "--job", "team-a/llama"),
    ):
        root = root_cause(report, "oom_cgroup", victim)
        assert (root["rank"], root["host"], root["memory"]["limit"]) == (1, NODE, 200 * MIB)
        assert (root["confidence"], functions(root)) == ("observed", ["allocate", "<module>"])
        assert rank(report, 0)["caused_by"] == root["id"]
        pod, workload = report["job"]["pod"], report["job"]["workload"]
        assert (pod["namespace"], pod["name"], pod["container"]) == ("team-a", "llama-1", "trainer")
        assert workload == {"kind": "JobSet", "name": "llama"}
    assert said in " ".join(one_screen(cluster.node, "--job", "team-a/llama").split())
    assert cluster.fleet.ask("jobs", env=reader(cluster, "team-b")) == []


def test_guide(cluster):
    """Steps 3 and 4. The fixture has done the first two, without a registry."""
    start, events = blocks("kubernetes", 3)
    cluster.shell(start.replace("IMAGE", f"{IMAGE}:daemon").replace("python3", PYTHON))
    wait_until(lambda: "ran out of memory (OOM)" in cluster.shell(events), "the Event")

    # The API server has no way to the kubelet, so containerd runs what `kubectl exec` would.
    (ask,) = blocks("kubernetes", 4)
    found, _, command = cluster.shell(ask.replace("kubectl exec", "echo")).partition(" -- ")
    pod = cluster.pod("kube-system/" + found.rpartition("pod/")[2])
    default = pod["spec"]["containers"][0]["name"]
    (status,) = [each for each in pod["status"]["containerStatuses"] if each["name"] == default]
    inside = f"ctr -n k8s.io task exec --exec-id guide {status['containerID'].split('/')[-1]}"
    answer = cluster.node.shell(f"{inside} {command.splitlines()[0]}")
    print(answer)
    assert "pod default/leak ran out of memory (OOM)" in " ".join(answer.split())
    assert "The daemon watches in the libbpf tier" in cluster.node.shell(
        f"{inside} rankwatch doctor"
    )


def test_two_tenants(cluster):
    """Their ranks would make one job, and they have the uid of the node's user alice."""
    program = "import progress, time; progress.report('ready'); time.sleep(900)"
    sleeper = [PYTHON, "-c", program]
    shared = {
        "PYTHONPATH": f"{FILES}/jobs",
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "trainer",
        "MASTER_PORT": 29500,
    }
    titles = ["team-a/tenant", "team-b/tenant"]
    for number, title in enumerate(titles):
        variables, user = shared | {"RANK": number}, {"runAsUser": 1000}
        cluster.create(pod_object(title, *sleeper, env=variables, securityContext=user))
    pids = [started(cluster, title) for title in titles]
    reports = [cluster.node.ask("why", "--job", title) for title in titles]
    assert [[each["pid"] for each in report["findings"]] for report in reports] == [
        [each] for each in pids
    ]
    assert [report["job"]["user"] for report in reports] == ["team-a", "team-b"]

    assert cluster.node.ask("jobs", user="alice") == []
    assert cluster.node.run("rankwatch", "why", pids[0], user="alice", check=False).returncode == 1

    script = (
        f"RANK=0 WORLD_SIZE=1 {PYTHON} -c '1 / 0'; rankwatch jobs --json > /tmp/jobs;"
        f"rankwatch why --job {titles[1]}; echo status $?; cat /tmp/jobs; echo done"
    )
    cluster.create(pod_object("team-b/curious", "sh", "-c", script))
    wait_until(lambda: cluster.log("team-b/curious").endswith("done"), "root in a pod to ask")
    log = cluster.log("team-b/curious")
    assert "status 1" in log
    listed = json.loads(log[log.index("\n[") : log.rindex("]") + 1])
    uid = cluster.pod("team-b/curious")["metadata"]["uid"]
    assert {job["pod"]["uid"] for job in listed} == {uid}
    assert "python_exception" in [job["cause"] for job in listed]
    for title in titles:
        cluster.kubectl("delete", "pod", "-n", *title.split("/"), "--wait=false")


def scratch_of(cluster, name):
    uid = cluster.pod(f"team-a/{name}")["metadata"]["uid"]
    return f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/scratch"


def delete(cluster, name):
    cluster.kubectl("delete", "pod", "-n", "team-a", name, "--wait=false")


def fill_its_disk(cluster, name):
    cluster.node.shell(f"head -c 4M /dev/zero > {scratch_of(cluster, name)}/large")


def fail_its_probe(cluster, name):
    cluster.node.run("touch", f"{scratch_of(cluster, name)}/sick")


def drain(cluster, name):
    cluster.kubectl(
        "drain", NODE, f"--pod-selector=case={name}", "--force", "--delete-emptydir-data"
    )


def preempt(cluster, _):
    cluster.kubectl("create", "priorityclass", "urgent", "--value=1000")
    wants = {"resources": {"requests": {"memory": "2500Mi"}}}
    cluster.create(
        pod_object("team-b/urgent", "sleep", 0, container=wants, priorityClassName="urgent")
    )


@pytest.mark.parametrize(
    ("stop", "reason", "words"),
    [
        (delete, "pod.deleted", "was deleted"),
        (fill_its_disk, "pod.evicted", "was evicted by the kubelet"),
        (fail_its_probe, "pod.probe_failed", "failed a probe"),
        (preempt, "pod.preempted", "was preempted"),
        (drain, "pod.drained", "its node was drained"),
    ],
)
def test_why_a_pod_was_stopped(cluster, stop, reason, words):
    name = stop.__name__.replace("_", "-")
    title = f"team-a/{name}"
    pod = pod_object(title, *LONE, labels={"case": name})
    (trainer,) = pod["spec"]["containers"]
    pod["spec"]["volumes"].append({"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}})
    trainer["volumeMounts"].append({"name": "scratch", "mountPath": "/scratch"})
    trainer["resources"] = {"requests": {"memory": "2500Mi" if stop is preempt else "1Mi"}}
    if stop is fail_its_probe:
        healthy = {"command": ["sh", "-c", "! test -e /scratch/sick"]}
        trainer["livenessProbe"] = {"exec": healthy, "timeoutSeconds": 60, "failureThreshold": 1}
    cluster.create(pod)
    started(cluster, title)
    try:
        stop(cluster, name)
        event = verdict_on(cluster, title)
    finally:
        cluster.kubectl("uncordon", NODE)
    assert f"pod {title}" in event["message"] and words in event["message"]
    root = cluster.node.ask("why", "--job", title)["root_cause"]
    assert (root["cause"], root["reason"]) == ("container_stop", reason)
    assert words in " ".join(one_screen(cluster.node, "--job", title).split())


def test_metrics_come_from_the_unprivileged_container(cluster):
    address = cluster.kubectl(
        "get", "pods", "-n", "kube-system", "-ojsonpath={.items[0].status.podIP}"
    )
    scrape = (
        rf"exec 3<>/dev/tcp/{address}/9465; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
    )
    assert 'tier="libbpf"' in cluster.node.shell(scrape)
