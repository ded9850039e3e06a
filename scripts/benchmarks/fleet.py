"""The fleet at scale, with real parts copied to simulated nodes, on a real PostgreSQL."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from benchmarks.harness import IDLE_RANK, Result, daemon, rss_megabytes, start_rank
from benchmarks.merge import JOBS, NODES, RANKS, VICTIM, moved_to, name_of, real_reports
from rankwatch.fleet.shipper import Shipper
from rankwatch.model.fleet import Change, ChangePage
from rankwatch.model.nodes import NodeReport

PARTS = 1_000_000
PLANTED = name_of(777)
AT_ONCE = 4
# Copies one row of `parts` many times. One job in 1,000 meets a fault of a node, at random.
COPIES = f"""
INSERT INTO rankwatch.parts SELECT
    host, md5(n::text), store, owner, n::text, NULL, ARRAY[n::text], md5(owner), n::text, program,
    ranks, ranks, true, true, at, CASE WHEN is_fault THEN at END, at, at,
    CASE WHEN is_fault THEN 'gpu.xid_79' END, 'One of its GPUs failed.', NULL, 0, 0, body
FROM (
    SELECT n, host, 'user' || n % 211 AS owner, 'train' || n % 1009 || '.py' AS program,
        now() - random() * interval '28 days' AS at,
        random() < CASE host WHEN '{PLANTED}' THEN 0.05 ELSE 0.001 END AS is_fault
    FROM generate_series(1, {PARTS}) n, concat('gpu', lpad((1 + n % {NODES})::text, 4, '0')) host
) made, (SELECT store, ranks, body FROM rankwatch.parts WHERE host = '{name_of(0)}') real
"""


def at_scale() -> Iterator[Result]:
    sys.path.append(str(JOBS.parent))
    bystander, victim = real_reports()
    parts = [moved_to(victim if node == VICTIM else bystander, node) for node in range(NODES)]
    with import_module("support.postgres").running_postgres() as server:
        _run(server.admin_url, "fleet", "init")
        shared = server.url("nodes", "rankwatch_any_node")
        start = time.monotonic()
        with multiprocessing.Pool(AT_ONCE) as pool:
            pool.starmap(_ship, [(shared, part) for part in parts])
        what = f"{NODES:,} nodes ship one failure, each on a new TLS connection"
        yield Result(what, time.monotonic() - start, "s", 30)

        reader = server.url(victim.job.user, "rankwatch_reader")
        server.sql("ANALYZE")
        seconds, answer = _run(reader, "why", "--job", parts[0].job.id)
        assert "segmentation fault" in answer and f"ranks 0-{NODES * RANKS - 1}" in answer, answer
        yield Result("  `why --job` on it", seconds, "s", 2)

        server.sql(COPIES)
        server.sql("VACUUM ANALYZE rankwatch.parts")
        seconds, text = _run(server.url("boss", "rankwatch_admin"), "fleet", "nodes", "--json")
        bad = [node["host"] for node in json.loads(text) if node["state"] == "bad"]
        yield Result(f"`fleet nodes` over {PARTS:,} parts", seconds, "s", 3)
        yield Result("  the planted node is not the first", float(bad[:1] != [PLANTED]), "", 0)
        yield Result(f"  sound nodes called bad, of {NODES:,}", len(set(bad) - {PLANTED}), "")
        name = str(random.randrange(PARTS // 211) * 211)
        seconds, _ = _run(server.url("user0", "rankwatch_reader"), "why", "--job", name)
        yield Result("  `why --job` on a job of one node among those", seconds, "s", 2)
        yield Result("  `jobs` of its user", _run(server.url("user0"), "jobs")[0], "s", 2)
        ((size,),) = server.sql("SELECT pg_total_relation_size('rankwatch.parts')")
        yield Result(f"  a part of {RANKS} ranks, with indexes", size / PARTS / 1000, "kB")
        yield _size_of_the_shipper(server, shared)


def _ship(url: str, part: NodeReport) -> None:
    page = ChangePage([Change(part)], "store:1", [])
    assert Shipper(url, part.host, lambda *_: page, print).ship() == 1


def _size_of_the_shipper(server: Any, url: str) -> Result:
    variables = {"RANKWATCH_FLEET_URL": url}
    shipped = "SELECT FROM rankwatch.parts WHERE host = %s AND final"
    with (
        daemon(),
        subprocess.Popen(["rankwatch", "fleet", "ship"], env=os.environ | variables) as it,
    ):
        for port in range(count := 50):
            for rank in [start_rank(IDLE_RANK, rank, RANKS, port) for rank in range(RANKS)]:
                rank.kill()
                rank.wait()
        while len(server.sql(shipped, os.uname().nodename)) < count:
            time.sleep(0.5)
        size = rss_megabytes(it.pid)
        it.terminate()
    return Result(f"RSS of the shipper after {count} jobs", size, "MB", 40)


def _run(url: str, *arguments: str) -> tuple[float, str]:
    start, variables = time.monotonic(), os.environ | {"RANKWATCH_FLEET_URL": url}
    text = subprocess.check_output(["rankwatch", *arguments], env=variables, text=True)
    return time.monotonic() - start, text
