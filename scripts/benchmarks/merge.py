"""`why --hosts` for a large job, from the bytes of the replies to the text of the answer."""

import gc
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, daemon
from rankwatch import Client
from rankwatch.cli.hosts.exchange import READY, REPLY, TIME, Exchange, encode, line
from rankwatch.diagnosis.nodes import condense, find_job, merge
from rankwatch.model.nodes import NodeReport, Reply
from rankwatch.model.report import Finding, Report
from rankwatch.model.text import timestamp
from rankwatch.render.answer import render_answer

NODES, RANKS = 2048, 8
VICTIM = 1337
JOBS = Path(__file__).resolve().parents[2] / "tests/jobs"


def many_nodes() -> Iterator[Result]:
    bystander, victim = real_reports()
    for what, reports, budget in (
        ("one crashes", [victim if n == VICTIM else bystander for n in range(NODES)], 2),
        ("all crash", [victim] * NODES, 2),
    ):
        replies = [_reply(report, node) for node, report in enumerate(reports)]
        seconds = statistics.median(_time_to_answer(replies) for _ in range(5))
        yield Result(f"merging {NODES:,} nodes of {RANKS} ranks; {what}", seconds, "s", budget)
    yield Result("  a node's reply", len(replies[0]) / 1000, "kB")


def _time_to_answer(replies: list[bytes]) -> float:
    start = time.perf_counter()
    gc.disable()  # as the command does
    heard = []
    for node, reply in enumerate(replies):
        exchange, now = Exchange(name_of(node), b""), time.time_ns()
        exchange.hear(line(READY), now)
        # Every clock is a little off, so that every time has to be corrected.
        exchange.hear(line(TIME, b"%d" % (now + 150_000)), now + 100_000)
        exchange.hear(reply, now)
        heard.append(exchange.outcome(0, 0))
    match = find_job(heard)
    assert match
    report = merge(match, heard)
    gc.enable()
    answer = render_answer(report)
    seconds = time.perf_counter() - start
    assert "segmentation fault" in answer and f"ranks 0-{NODES * RANKS - 1}" in answer, answer
    assert len(answer.splitlines()) <= 24, answer
    return seconds


def real_reports() -> tuple[Report, Report]:
    """Of two launchers, whose job ends when the last rank crashes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with daemon():
        launchers = []
        for node in range(2):
            command = [JOBS / "launch_node.py", node, 2, RANKS, address, sys.executable]
            arguments = [sys.executable, *map(str, command), f"{JOBS}/rank.py", "segfault"]
            launcher = subprocess.Popen(
                arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            assert launcher.stdout
            launcher.stdout.readline()
            launchers.append(launcher)
        for _ in range(RANKS):
            assert launchers[1].stdout and launchers[1].stdout.readline()
        last = next(each for each in Client().ranks() if each.rank == 2 * RANKS - 1)
        assert last.pid
        os.kill(last.pid, signal.SIGUSR1)
        for launcher in launchers:
            launcher.communicate()
        while not all(
            (reports := [Client().why(each.pid) for each in launchers])[n].final for n in (0, 1)
        ):
            time.sleep(0.1)
    return reports[0], reports[1]


def _reply(report: Report, node: int) -> bytes:
    reply = Reply(name_of(node), timestamp(time.time_ns()), parts=[moved_to(report, node)])
    return line(REPLY, encode(reply))


def moved_to(report: Report, node: int) -> NodeReport:
    """The same as a part of a large job."""

    def moved(finding: Finding) -> Finding:
        return finding.replace(
            id=f"{finding.id}{node}",
            caused_by=finding.caused_by and f"{finding.caused_by}{node}",
            rank=None if finding.rank is None else finding.rank % RANKS + node * RANKS,
        )

    assert report.root_cause
    copy = report.replace(
        job=report.job.replace(
            id=f"{report.job.id}{node:04}",
            world_size=NODES * RANKS,
            rendezvous=f"{name_of(0)}:29500",
        ),
        subject=None,
        root_cause=moved(report.root_cause),
        findings=[moved(each) for each in report.findings],
    )
    return condense(copy, name_of(node))


def name_of(node: int) -> str:
    return f"gpu{node + 1:04}"
