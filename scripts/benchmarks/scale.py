"""Ten times the ranks, ten times the findings, and many jobs in a row."""

import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import rankwatch
from benchmarks.harness import (
    IDLE_RANK,
    Result,
    cpu_percent,
    cpu_seconds,
    daemon,
    rss_megabytes,
    start_rank,
)
from rankwatch.model.settings import Settings
from rankwatch.store import Store, WholeJob

RANKS_OF_A_JOB = 8
FINDINGS_OF_A_JOB = RANKS_OF_A_JOB + 1
JOBS = 10_000
# What two runs of the same size can differ by.
AS_FAST = 1.25
# Above every real pid of the benchmark.
FIRST_STORED_PID = 3_000_000


def many_ranks() -> Iterator[Result]:
    taken = []
    for count in (64, 640):
        with daemon() as process, _running(count) as ranks:
            time.sleep(20)  # a job is sampled faster at first
            cpu = cpu_percent(process.pid, 30)
            # About as many jobs each time, since the first question about one also saves it.
            taken.append((cpu, _why_milliseconds([each.pid for each in ranks[-64:]])))
            yield Result(f"CPU with {count} ranks in jobs of {RANKS_OF_A_JOB}", cpu, "%")
            yield Result("  RSS", rss_megabytes(process.pid), "MB")
            yield Result("  `why` of one of them, median", taken[-1][1], "ms")
    yield from _ratios("ranks", *taken)


def many_findings() -> Iterator[Result]:
    """The store is filled with copies of one real job."""
    taken = []
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as state:
            with daemon(state):
                job = rankwatch.Client().why(_fail(RANKS_OF_A_JOB, 0), wait=10).job.id
            pids = _fill(state, job, count // FINDINGS_OF_A_JOB)
            with daemon(state) as process:
                why, before = _why_milliseconds(pids), cpu_seconds(process.pid)
                for port in range(100):
                    rankwatch.Client().why(_fail(RANKS_OF_A_JOB, port))
                taken.append((10 * (cpu_seconds(process.pid) - before), why))
        yield Result(f"CPU for a further job, {count:,} findings stored", taken[-1][0], "ms")
        yield Result("  `why` of one of them, median", why, "ms")
    yield from _ratios("findings", *taken)


def many_jobs() -> Iterator[Result]:
    """In bursts, each once the last is over: jobs that wait for the store do take memory."""
    sizes = []
    with daemon() as process:
        client = rankwatch.Client()
        for first in range(0, JOBS, JOBS // 100):
            pids = [_fail(2, port) for port in range(first, first + JOBS // 100)]
            assert all(client.why(pid).root_cause for pid in pids[::10])
            while not client.why(pids[-1]).final:
                time.sleep(0.2)
            sizes.append(rss_megabytes(process.pid))
    early, late = statistics.median(sizes[10:20]), statistics.median(sizes[-10:])
    yield Result(f"RSS after {JOBS:,} failed jobs", late, "MB")
    yield Result(f"  its growth since job {JOBS * 15 // 100:,}", late - early, "MB", 1)


def _ratios(what: str, few: tuple[float, float], many: tuple[float, float]) -> Iterator[Result]:
    yield Result(f"CPU at ten times the {what}", many[0] / few[0], "x", 10)
    yield Result(f"`why` at ten times the {what}", many[1] / few[1], "x", AS_FAST)


@contextmanager
def _running(count: int) -> Iterator[list["subprocess.Popen[bytes]"]]:
    ranks = [
        start_rank(IDLE_RANK, each % RANKS_OF_A_JOB, RANKS_OF_A_JOB, each // RANKS_OF_A_JOB)
        for each in range(count)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def _fail(size: int, port: int) -> int:
    ranks = [start_rank(IDLE_RANK, rank, size, port) for rank in range(size)]
    for rank in ranks:
        rank.kill()
        rank.wait()
    return ranks[0].pid


def _why_milliseconds(pids: list[int]) -> float:
    client, delays = rankwatch.Client(), []
    for pid in random.Random(0).choices(pids, k=300):
        start = time.perf_counter()
        client.why(pid)
        delays.append(1000 * (time.perf_counter() - start))
        time.sleep(0.01)
    return statistics.median(delays)


def _fill(state: str, original: str, copies: int) -> list[int]:
    with closing(Store(state, create=True, limits=Settings())) as store:
        job, evidence = store.job(original, None), store.evidence(original)
        assert job and len(job.report.findings) == FINDINGS_OF_A_JOB
        entries = [store.processes(each.pid or 0, None)[0] for each in job.report.findings]
        pids = range(FIRST_STORED_PID, FIRST_STORED_PID + copies * len(entries))

        def copy(number: int) -> WholeJob:
            name, first = f"{number:012x}", pids[number * len(entries)]
            report = job.report.replace(job=job.report.job.replace(id=name), final=True)
            processes = [
                entry.replace(job=name, pid=pid, ns_pid=pid)
                for pid, entry in enumerate(entries, first)
            ]
            return WholeJob(job.replace(report=report), evidence, processes, None)

        for start in range(0, copies, 500):
            store.save_all([copy(each) for each in range(start, min(start + 500, copies))])
    return list(pids)
