"""A bug in diagnosis costs the verdict, and nothing else."""

import json
import urllib.request

from support.machine import free_port

BUG = """
from rankwatch.diagnosis import report
report.with_retry_advice = lambda report: {}["bug"]
"""


def test_job_is_answered_counted_and_kept_for_a_later_diagnosis(host, ebpf):
    host.configure(metrics_port=(port := free_port()))
    daemon = host.start_daemon(altered_by=BUG)
    victim, peer = host.idle_ranks(2)
    assert [row.cause for row in host.client.ranks() if row.role == "rank"] == ["running"] * 2
    for rank in (victim, peer):
        rank.kill()
        rank.wait()
    event = next(iter(host.client.events(after="0-0")))
    assert (event.kind, event.cause, event.avoid_node) == ("death", "unknown", None)
    root = host.client.why(victim.pid).root_cause
    assert (root.cause, root.confidence, root.exit.signal) == ("unknown", "unknown", "SIGKILL")
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        assert b"\nrankwatch_undiagnosed_jobs_total 1.0\n" in reply.read()

    daemon.process.terminate()
    daemon.wait()
    answer = host.run("rankwatch", "why", victim.pid).stdout
    assert "diagnosis failed" in " ".join(answer.split())
    host.run("rankwatch", "bundle", victim.pid, "-o", "job.bundle")
    again = json.loads(host.run("rankwatch", "why", "--bundle", "job.bundle", "--json").stdout)
    assert again["root_cause"]["cause"] == "killed_by_process"
