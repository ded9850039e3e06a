"""Prometheus metrics from the real daemon, and the example rules."""

import http.client
import json
import re
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.debian import program_from
from support.machine import CHECKOUT, free_port
from support.waiting import wait_until

RULES = CHECKOUT / "examples/alerts.yml"
KILLS = ("rankwatch_failures_total", "killed_by_process")


@pytest.fixture(scope="module")
def promtool():
    return program_from("prometheus", "promtool")


def get(port, path="/metrics"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", path)
    with connection.getresponse() as reply:
        return reply.status, reply.read().decode()


def values(text):
    families = text_string_to_metric_families(text)
    samples = (each for family in families for each in family.samples)
    return {(each.name, *each.labels.values()): each.value for each in samples}


def serving_daemon(host):
    host.configure(metrics_port=(port := free_port()))
    host.start_daemon()
    return port


@pytest.mark.usefixtures("ebpf")
def test_jobs_change_the_values_and_add_no_series(host):
    port = serving_daemon(host)
    before = values(get(port)[1])
    job = host.start(*host.toy_job())
    victim = job.ready()[1]
    host.await_ranks(2)
    during = values(get(port)[1])
    assert (during["rankwatch_jobs",], during["rankwatch_ranks",], during[KILLS]) == (1, 2, 0)
    assert 0 < during["rankwatch_memory_limit_ratio",] < 1
    host.kill(victim)
    assert next(iter(host.client.events(after="0-0"))).kind == "death"
    after = values(get(port)[1])
    assert (after[KILLS], after["rankwatch_store_writable",]) == (1, 1)
    assert before.keys() == during.keys() == after.keys()


@pytest.mark.usefixtures("ebpf")
def test_file_follows_events_and_no_planted_link(host):
    file, precious = host.folder / "rankwatch.prom", host.folder / "precious"
    precious.write_text("kept")
    for name in (file, host.folder / "rankwatch.prom.new"):
        name.symlink_to(precious)
    host.configure(metrics_file=str(file))
    host.start_daemon()
    host.failed_job()
    wait_until(lambda: not file.is_symlink() and values(file.read_text())[KILLS], "the metrics")
    assert (precious.read_text(), file.stat().st_mode & 0o777) == ("kept", 0o644)


def test_idle_and_senseless_connections_do_not_lock_a_scraper_out(host):
    port = serving_daemon(host)
    others = [socket.create_connection(("127.0.0.1", port)) for _ in range(40)]
    others[-1].sendall(b"\xff" * 20000)
    assert get(port)[0] == 200
    assert get(port, "/../etc/passwd") == (404, "GET /metrics\n")
    assert others[0].recv(1) == b""
    for each in others:
        each.close()


def test_trouble_is_logged_and_the_daemon_watches_anyway(host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        host.configure(metrics_port=port, metrics_file=f"{host.folder}/absent/rankwatch.prom")
        daemon = host.start_daemon()
    assert f"port {port}: Address already in use" in daemon.greeting
    while "absent/rankwatch.prom: No such file" not in daemon.greeting:
        daemon.greeting += daemon.read_line()
    assert host.client.jobs() == []


def test_promtool_accepts_the_metrics_and_the_rules_and_docs_use_real_ones(host, promtool):
    (host.folder / "metrics").write_text(text := get(serving_daemon(host))[1])
    with open(host.folder / "metrics") as metrics:
        host.run(promtool, "check", "metrics", stdin=metrics)
    host.run(promtool, "check", "rules", RULES)
    names = {name for name, *_ in values(text)}
    assert set(re.findall(r"rankwatch_\w+", RULES.read_text())) <= names
    manual = (CHECKOUT / "docs/metrics.md").read_text()
    assert all(f"`{name.removeprefix('rankwatch_')}" in manual for name in names)


@pytest.mark.parametrize(
    ("alert", "series", "bad_values"),
    [
        ("TrainingNodeIsFaulty", "rankwatch_node_faults_total", "0x10 1x10"),
        ("TrainingJobRanOutOfMemory", 'rankwatch_failures_total{cause="oom_host"}', "0x10 1x10"),
        ("TrainingJobIsStalled", "rankwatch_stalled_jobs", "0x5 1x15"),
        ("RankwatchIsMissingEvidence", "rankwatch_lost_events_total", "0x10 9x10"),
        ("RankwatchIsMissingEvidence", "rankwatch_store_writable", "1x10 0x10"),
        ("RankwatchIsDown", "rankwatch_updated_timestamp_seconds", "0+60x10 600x10"),
    ],
)
def test_rule_fires_only_once_things_go_wrong(host, promtool, alert, series, bad_values):
    firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    case = {
        "interval": "1m",
        "input_series": [{"series": series, "values": bad_values}],
        "promql_expr_test": [
            {"expr": firing, "eval_time": "5m", "exp_samples": []},
            {"expr": firing, "eval_time": "20m", "exp_samples": [{"labels": "{}", "value": 1}]},
        ],
    }
    (host.folder / "case.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    host.run(promtool, "test", "rules", "case.yml")
