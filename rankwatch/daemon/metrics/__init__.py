"""Prometheus metrics, in a file or on a loopback port. See docs/metrics.md."""

from rankwatch.daemon.api.server import Server
from rankwatch.daemon.metrics.collector import Collector
from rankwatch.daemon.metrics.outlets import serve_on_port, write_forever
from rankwatch.model.settings import Settings


def publish_metrics(server: Server, settings: Settings) -> None:
    """Start to publish the metrics. Trouble is logged, and never keeps the daemon from watching."""
    collector, background = Collector(server), server.engine.background
    if settings.metrics_file:
        background.spawn(write_forever(settings.metrics_file, collector, background))
    if settings.metrics_port:
        serve_on_port(settings.metrics_port, collector, background)
