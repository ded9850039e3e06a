"""The metrics. No label comes from a job or a user, so the series are a fixed set."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rankwatch.daemon.api.server import Server
from rankwatch.model.causes import CAUSES, is_failure
from rankwatch.model.listings import EventRow
from rankwatch.tracking.memory_warning import memory_limits

_CAUSES = sorted(filter(is_failure, CAUSES))
_HANGS = [cause for cause in _CAUSES if CAUSES[cause].family == "hang" or cause == "unknown"]


class Collector:
    """Gives prometheus-client the daemon's current values."""

    def __init__(self, server: Server) -> None:
        self.changed = asyncio.Event()
        self._server = server
        self._events: Counter[tuple[str, str | None]] = Counter()
        self._node_faults = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        server.engine.announcer.subscribe(self._count)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_events()
        yield from self._of_jobs()
        yield from self._of_the_daemon()

    def _count(self, _: int, event: EventRow) -> None:
        self._events[event.kind, event.cause] += 1
        self._node_faults += bool(event.avoid_node)
        self.changed.set()

    def _of_events(self) -> Iterator[Metric]:
        for name, kind, causes, meaning in (
            ("failures", "death", _CAUSES, "Root causes found for failed jobs."),
            ("stalls", "stall", _HANGS, "Stalls found in running jobs."),
        ):
            family = CounterMetricFamily(f"rankwatch_{name}", meaning, labels=["cause"])
            # Also at zero, since increase() misses a series' first value.
            for cause in causes:
                family.add_metric([cause], self._events[kind, cause])
            yield family
        warnings = self._events["memory_warning", None]
        yield _counter("memory_warnings", "Warnings that a job nears a memory limit.", warnings)
        yield _counter("node_faults", "Events that say to avoid this node.", self._node_faults)

    def _of_jobs(self) -> Iterator[Metric]:
        jobs = self._server.engine.tracker.jobs.values()
        running = [job for job in jobs if job.is_listed and not job.ended]
        ranks = sum(rank.alive for job in running for rank in job.with_role("rank"))
        stalled = sum(bool(job.announced_stall) for job in running)
        used = (1 - limit.room / limit.limit for job in running for limit in memory_limits(job))
        yield _gauge("jobs", "Running jobs.", len(running))
        yield _gauge("stalled_jobs", "Running jobs that are stalled.", stalled)
        yield _gauge("ranks", "Living ranks.", ranks)
        yield _gauge("memory_limit_ratio", "Use of the fullest limit.", max(used, default=0))

    def _of_the_daemon(self) -> Iterator[Metric]:
        status = self._server.status()
        info = GaugeMetricFamily("rankwatch_info", "The daemon.", labels=["version", "tier"])
        info.add_metric([status.version, status.tier], 1)
        yield info
        yield _gauge("updated_timestamp_seconds", "When these were taken.", time.time())
        yield _gauge("store_writable", "0 while it answers from memory.", not status.store_problem)
        yield _counter("damaged_stores", "Stores set aside.", len(status.damaged_stores))
        yield _counter("dropped_jobs", "Jobs that could not be saved.", status.dropped_jobs)
        yield _counter("undiagnosed_jobs", "Jobs whose diagnosis failed.", status.undiagnosed_jobs)
        yield _counter("lost_events", "Events that the kernel had to drop.", status.lost_events)
        yield _counter("refused_requests", "Requests over a limit.", status.refused_requests)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"rankwatch_{name}", meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"rankwatch_{name}", meaning, value)
