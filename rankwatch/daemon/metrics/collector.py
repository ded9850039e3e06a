"""The metrics. No label comes from a job or a user, so the series are a fixed set.

That also leaves nothing to escape. prometheus-client would add 3.5 MB to the daemon to print them.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from rankwatch.daemon.api.server import Server
from rankwatch.diagnosis.slow.profiles import slow_of
from rankwatch.model.causes import CAUSES, is_failure
from rankwatch.model.listings import EventRow
from rankwatch.tracking.memory_warning import memory_limits

_CAUSES = sorted(filter(is_failure, CAUSES))
_HANGS = [cause for cause in _CAUSES if CAUSES[cause].family == "hang" or cause == "unknown"]


class Collector:
    """Gives the daemon's current values in Prometheus's text format."""

    def __init__(self, server: Server) -> None:
        self.changed = asyncio.Event()
        self._server = server
        self._events: Counter[tuple[str, str | None]] = Counter()
        self._node_faults = 0
        server.engine.announcer.subscribe(self._count)

    def text(self) -> bytes:
        return "".join(self.collect()).encode()

    def collect(self) -> Iterator[str]:
        yield from self._of_events()
        yield from self._of_jobs()
        yield from self._of_the_daemon()

    def _count(self, _: int, event: EventRow) -> None:
        self._events[event.kind, event.cause] += 1
        self._node_faults += bool(event.avoid_node)
        self.changed.set()

    def _of_events(self) -> Iterator[str]:
        for name, kind, causes, meaning in (
            ("failures", "death", _CAUSES, "Root causes found for failed jobs."),
            ("stalls", "stall", _HANGS, "Stalls found in running jobs."),
        ):
            # Also at zero, since increase() misses a series' first value.
            counts = {f'{{cause="{cause}"}}': self._events[kind, cause] for cause in causes}
            yield _family(f"{name}_total", "counter", meaning, counts)
        warnings = self._events["memory_warning", None]
        yield _counter("memory_warnings", "Warnings that a job nears a memory limit.", warnings)
        yield _counter("slowdowns", "Slowdowns found in running jobs.", self._events["slow", None])
        yield _counter("node_faults", "Events that say to avoid this node.", self._node_faults)

    def _of_jobs(self) -> Iterator[str]:
        jobs = self._server.engine.tracker.jobs.values()
        running = [job for job in jobs if job.is_listed and not job.ended]
        ranks = sum(rank.alive for job in running for rank in job.with_role("rank"))
        stalled = sum(bool(job.announced_stall) for job in running)
        lost = [slow.lost_share for slow in map(slow_of, running) if slow and not slow.until]
        used = (1 - limit.room / limit.limit for job in running for limit in memory_limits(job))
        yield _gauge("jobs", "Running jobs.", len(running))
        yield _gauge("stalled_jobs", "Running jobs that are stalled.", stalled)
        yield _gauge("slow_jobs", "Running jobs that are slow.", len(lost))
        yield _gauge("slow_lost_ratio", "Share of time lost by the slowest.", max(lost, default=0))
        yield _gauge("ranks", "Living ranks.", ranks)
        yield _gauge("memory_limit_ratio", "Use of the fullest limit.", max(used, default=0))

    def _of_the_daemon(self) -> Iterator[str]:
        status = self._server.status()
        labels = f'{{tier="{status.tier}",version="{status.version}"}}'
        yield _family("info", "gauge", "The daemon.", {labels: 1})
        yield _gauge("updated_timestamp_seconds", "When these were taken.", time.time())
        yield _gauge("store_writable", "0 while it answers from memory.", not status.store_problem)
        yield _counter("damaged_stores", "Stores set aside.", len(status.damaged_stores))
        yield _counter("dropped_jobs", "Jobs that could not be saved.", status.dropped_jobs)
        yield _counter("undiagnosed_jobs", "Jobs whose diagnosis failed.", status.undiagnosed_jobs)
        yield _counter("lost_events", "Events that the kernel had to drop.", status.lost_events)
        yield _counter("refused_requests", "Requests over a limit.", status.refused_requests)


def _gauge(name: str, meaning: str, value: float) -> str:
    return _family(name, "gauge", meaning, {"": value})


def _counter(name: str, meaning: str, value: float) -> str:
    return _family(f"{name}_total", "counter", meaning, {"": value})


def _family(name: str, kind: str, meaning: str, by_labels: Mapping[str, float]) -> str:
    name = f"rankwatch_{name}"
    series = (f"{name}{labels} {float(value)}\n" for labels, value in by_labels.items())
    return "".join([f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n", *series])
