"""The recording itself. record.py starts it inside its namespaces."""

import gzip
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import rankwatch
from compat import interface
from compat.recorder import jobs, tap
from compat.recorder.nodes import JOBS, Node, prepare, program, stop, wait_for

OUTPUT = Path("/srv/output")
YEARS_LATER = {
    "PYTHONPATH": f"/srv/release:/srv/packages:{JOBS}/wrong_clock",
    "CLOCK_AHEAD": str(1000 * 86400),
}


def main():
    prepare()
    tap.install()
    save("interface.json.gz", interface.describe())
    save("modules.json", interface.modules())
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree("/srv/release/examples", OUTPUT / "examples", ignore=unwanted)

    node = Node("gpu01")
    record_run(node)
    pids = record_jobs(node)
    save("pids.json", pids)
    record_answers_from_the_store(node, pids)
    record_hosts()
    print("recorded")


def record_run(node):
    """Without probes, `run` sends all four of its requests."""
    file = node.folder / "tapped.json"
    command = ["run", "--tier", "procfs", "--", *program("rank", "--shut-down-on", "SIGTERM")]
    tapped = ["python", "-m", "compat.recorder.tap", file, *command]
    run = node.start(*tapped, stderr=subprocess.PIPE)
    node.ready(run, 1)
    run.send_signal(signal.SIGTERM)
    run.communicate()
    save("socket/run.json.gz", json.loads(file.read_text()))


def record_jobs(node):
    jobs.GPUS.write_text("")
    daemon = node.start_daemon(under=os.getpid(), env=jobs.FAKE_DRIVER)
    pids = {
        "completed": jobs.completed(node),
        "exception": jobs.acting(node, "raise_error"),
        "segfault": jobs.acting(node, "segfault"),
        "killed": jobs.killed(node),
        "killed-by-its-child": jobs.killed_by_its_child(node),
        "gpu-fault": jobs.with_gpu_fault(node),
    }
    for number, (name, reason) in enumerate(jobs.SLURM_REASONS.items(), 701):
        pids[name] = jobs.cancelled_by_slurm(node, number, reason)
    wait_for(lambda: all(row.final for row in node.client.jobs(100)))
    pids |= {"unfinished": jobs.running(node), "stalled": jobs.stalled(node)}
    for name, pid in pids.items():
        save_bundle(node, name, pid)
    record_calls(node, pids)
    metrics = text_string_to_metric_families(Path("/srv/metrics.prom").read_text())
    save("metrics.json", interface.series(metrics))
    stop(daemon)
    save("stores/gpu01.db.gz", node.store())
    return pids


def record_calls(node, pids):
    """What a client sends to the daemon that watches the jobs, and gets back."""
    idle = subprocess.Popen(["sleep", "600"])
    calls = [
        ("why", {"pid": pids["killed"], "wait": 5}),
        ("why", {"pid": pids["stalled"]}),
        ("why", {"pid": 4_000_000}),
        ("jobs", {"limit": 5000}),
        ("jobs", {}),
        ("ranks", {}),
        ("recent_events", {}),
        ("events", {"after": "0-0", "timeout": 0}),
        ("stacks", {"pid": pids["stalled"]}),
        ("bundle", {"pid": pids["segfault"]}),
        ("status", {}),
        ("register", {"pid": idle.pid, "rank": 0, "world_size": 1, "name": "sweep"}),
    ]
    save("socket/calls.json.gz", [call(node, *described) for described in calls])
    idle.kill()
    idle.wait()


def call(node, method, arguments):
    tap.take()
    raised = None
    try:
        getattr(node.client, method)(**arguments)
    except rankwatch.RankwatchError as error:
        raised = type(error).__name__
    (exchange,) = tap.take()
    return {"method": method, "arguments": arguments, "raised": raised, **exchange}


def record_answers_from_the_store(origin, pids):
    """On another node, after another boot, as the tests will read it."""
    Path("/srv/boot_id").write_text("00000000-0000-4000-8000-000000000002\n")
    reader = Node("login")
    (state := reader.folder / "state").mkdir(mode=0o700)
    shutil.copy(origin.folder / "state/rankwatch.db", state)
    newest = reader.command("jobs", "--json")["output"][0]["id"]
    asked = [
        ["why", "--json"],
        ["why", "--job", newest[:6], "--json"],
        ["why", 4_000_000, "--json"],
        ["why", "--no-such-option"],
        ["jobs", "--limit", 100, "--json"],
        ["events", "--limit", 100, "--json"],
        ["ps", "--json"],
        *(["why", pid, "--json"] for pid in pids.values()),
        *(["bundle", pids[name], "-o", "-"] for name in ("segfault", "unfinished", "stalled")),
    ]
    save("stores/answers.json.gz", [reader.command(*arguments) for arguments in asked])

    idle = subprocess.Popen(["sleep", "600"])  # so that the daemon finds no job of its own
    daemon = reader.start_daemon("--tier", "procfs", under=idle.pid)
    calls = [
        ("why", {}),
        ("why", {"pid": pids["gpu-fault"]}),
        ("why", {"job": newest}),
        ("why", {"pid": 4_000_000}),
        ("jobs", {"limit": 5000}),
        ("jobs", {}),
        ("ranks", {}),
        ("recent_events", {}),
        ("events", {"after": "0-0", "timeout": 0}),
        ("bundle", {"pid": pids["exception"]}),
    ]
    save("socket/from-the-store.json.gz", [call(reader, *described) for described in calls])
    stop(daemon)

    # On their own node, long after its next boot, the unfinished jobs are known to be over.
    asked = [["why", pids[name], "--json"] for name in ("unfinished", "stalled")]
    save("stores/abandoned.json.gz", [origin.command(*words, env=YEARS_LATER) for words in asked])


def record_hosts():
    nodes, asker = [Node("gpu02"), Node("gpu03")], Node("asker")
    crash = jobs.on_two_nodes(nodes, "segfault", 29500)
    exited = jobs.on_two_nodes(nodes, "exit_with_3", 29501)
    save_bundle(nodes[0], "peer-on-another-node", crash[0])
    save_bundle(nodes[1], "exit-with-ranks-elsewhere", exited[1])
    sessions = []
    for subject in ([], [crash[0]], [4_000_000]):
        session = asker.command("why", *subject, "--hosts", "gpu[02-03]", "--json")
        session["exchanges"] = []
        for sent in sorted(Path("/srv/ssh").glob("*.sent")):
            lines = {
                direction: sent.with_suffix(f".{direction}").read_text().splitlines()
                for direction in ("sent", "received")
            }
            session["exchanges"].append({"node": sent.name.split(".")[1], **lines})
            sent.unlink()
        sessions.append(session)
    save("hosts.json.gz", sessions)
    for node in nodes:
        save(f"stores/{node.name}.db.gz", node.store())


def save_bundle(node, name, pid):
    path = OUTPUT / f"bundles/{name}.json.gz"
    path.parent.mkdir(exist_ok=True)
    writing = node.start("rankwatch", "bundle", pid, "-o", path)
    writing.communicate()
    assert writing.returncode == 0
    path.chmod(0o644)
    save(f"reports/{name}.json.gz", node.command("why", "--bundle", path, "--json")["output"])


def save(name, content):
    if not isinstance(content, bytes):
        rows = content.items() if name.endswith(".json") else ()
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rows)
        content = (f"{{\n{lines}\n}}\n" if lines else json.dumps(content, indent=1)).encode()
    path = OUTPUT / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content, mtime=0) if name.endswith(".gz") else content)


if __name__ == "__main__":
    main()
