"""A release's examples, as users copied them, with today's client and daemon."""

import io
import json
import runpy
import sys
import syslog
import urllib.request
from itertools import islice
from unittest.mock import Mock

import pytest

import rankwatch
from compat.recorded_daemon import recorded_daemon


@pytest.fixture
def example(release, daemon, monkeypatch):
    """Returns an example's globals."""
    monkeypatch.setenv("RANKWATCH_SOCKET", str(daemon / "socket"))
    return lambda name: runpy.run_path(release.folder / "examples" / name)


def test_slurm_epilog(example, release, monkeypatch):
    epilog, logged = example("slurm_epilog.py"), []
    monkeypatch.setattr(syslog, "syslog", logged.append)
    monkeypatch.setenv("SLURM_JOB_ID", "702")
    monkeypatch.setenv("SLURM_JOB_USER", "root")
    assert epilog["main"]() == 0
    assert ["job 702 was preempted" in line for line in logged] == [True]
    gpu_fault = rankwatch.Client().why(release.load("pids.json")["gpu-fault"])
    assert epilog["node_is_proven_faulty"](gpu_fault)


def test_elastic_launcher(example, release, monkeypatch):
    # Importing torch takes longer than all of these tests.
    for module in ("torch.distributed.elastic.multiprocessing.errors", "torch.distributed.run"):
        monkeypatch.setitem(sys.modules, module, Mock())
    error = Mock(get_first_failure=lambda: (1, Mock(pid=release.load("pids.json")["segfault"])))
    verdict = example("elastic_launcher.py")["verdict"](error)
    assert verdict.startswith("rankwatch (segfault, observed): Rank 1")
    assert "Avoid this node: no." in verdict


def test_webhook(example, monkeypatch):
    event = rankwatch.Client().recent_events()[-1]
    monkeypatch.setattr(sys, "stdin", io.StringIO(json.dumps(event.to_dict())))
    monkeypatch.setattr(sys, "argv", ["webhook.py", "http://127.0.0.1/"])
    monkeypatch.setattr(urllib.request, "urlopen", post := Mock())
    example("webhook.py")
    assert json.loads(post.call_args.args[0].data)["text"].startswith(f"gpu01, job {event.job}")


def test_checkpoint_on_warning(example, release, monkeypatch):
    """A real warning takes a memory limit, so a recorded event is relabelled."""
    calls = release.load("socket/calls.json.gz")
    (reply,) = (call["reply"] for call in calls if call["method"] == "events")
    reply["result"]["events"][-1]["kind"] = "memory_warning"
    with recorded_daemon(reply) as (address, _):
        client = rankwatch.Client(address)
        stream = client.events
        # So that the example's thread ends with the recorded page.
        events = reply["result"]["events"]
        client.events = lambda **filters: islice(stream(**filters), len(events))
        monkeypatch.setattr(rankwatch, "Client", lambda: client)
        assert example("checkpoint_on_warning.py")["flag_for_memory_warning"]().wait(60)
