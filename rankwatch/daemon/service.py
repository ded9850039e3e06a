"""`rankwatch daemon`."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from rankwatch.client.protocol import socket_path
from rankwatch.daemon.api.server import Listener, Server
from rankwatch.daemon.engine import Engine
from rankwatch.daemon.metrics import publish_metrics
from rankwatch.daemon.on_event import check_author, pass_events_on
from rankwatch.daemon.store_writer import StoreWriter
from rankwatch.model.errors import BadRequest, NotFound, Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.process import ProcessKey
from rankwatch.query.recovery import abandoned_job
from rankwatch.query.safe_diagnosis import report_on
from rankwatch.sources import proc
from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.config import read_settings_in_child, settings_path
from rankwatch.store import Replaced, Store, state_folder
from rankwatch.system import manager

T = TypeVar("T")
log = logging.getLogger(__name__)

_LAST_EVENTS_DEADLINE = 5.0
_MAY_BE_UNANNOUNCED = 16
_WITHOUT_PROBES = "signal senders cannot be seen without eBPF"


async def serve(under: int | None, tier: str | None) -> None:
    """Watch the node, or the tree below `under`, and answer on the socket until stopped."""
    settings = read_settings_in_child()
    if settings.on_event:
        check_author(settings_path())
    top = _existing(under) if under else None
    listener = Listener(socket_path())
    store = Store(state_folder(), create=True, limits=settings, await_room=True)
    if store.trouble:
        log.warning("%s", store.trouble)
    abandoned = _abandoned_jobs(store)
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    try:
        engine = Engine(StoreWriter(store), settings, whole_node=not top, top=top, tier=tier)
    except TierUnavailable as error:
        raise BadRequest(f"the {tier} tier is unavailable: {error}") from None

    conversations = Server(engine)
    if settings.metrics_file or settings.metrics_port:
        publish_metrics(conversations, settings)
    hook = pass_events_on(engine, settings.on_event) if settings.on_event else None
    for job in abandoned:
        if job.ended:
            engine.writer.save(job)
            engine.apply(engine.announcer.verdict(job, report_on(job)))
        elif not top or _lies_under(job, top):
            engine.carry_out(engine.tracker.restore(job))
    await engine.adopt()
    engine.background.spawn(engine.writer.prune_forever())
    if engine.owns_node:
        engine.background.spawn(engine.placer.clear_all_but(set(engine.tracker.jobs)))
        if settings.lock_memory and (problem := manager.lock_memory()):
            log.warning(
                "cannot lock its memory, and may be slow while the node thrashes: %s", problem
            )

    # Held in a name, since uvloop closes a server that is collected.
    server = await asyncio.start_unix_server(
        conversations.serve, sock=listener.bind(), backlog=1024
    )
    if reason := engine.node.tier_reason:
        what = "the probes were compiled by bcc" if engine.node.sees_signals else _WITHOUT_PROBES
        log.warning("%s: %s", what, reason)
    scope = f"what descends from pid {under}" if top else "this node"
    log.info("watching %s (tier %s), listening on %s", scope, engine.node.tier, listener.path)
    manager.notify("READY=1")
    while not stopped.is_set():
        manager.notify("WATCHDOG=1")
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stopped.wait(), manager.watchdog_interval())
    manager.notify("STOPPING=1")
    server.close()
    listener.remove()
    await engine.stop()
    if hook:
        hook.finish(_LAST_EVENTS_DEADLINE)


def _existing(pid: int) -> ProcessKey:
    found = proc.stat(pid)
    if not found or found.exited:
        raise NotFound(f"there is no process {pid} to watch under")
    return found.key


def _abandoned_jobs(store: Store) -> list[JobEvidence]:
    """Return the unfinished jobs, and those whose end may not have been announced."""
    ids = _despite_damage(lambda: [stored.report.job.id for stored in store.unfinished(None)]) or []
    ended = _despite_damage(partial(store.last_ended_failures, _MAY_BE_UNANNOUNCED)) or []
    jobs = (_despite_damage(partial(abandoned_job, store, job_id)) for job_id in ids + ended)
    return [job for job in jobs if job and not (job.id in ended and job.announced)]


def _despite_damage(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except Unreachable as error:
        log.warning("%s", error)
        return _despite_damage(read) if isinstance(error, Replaced) else None


def _lies_under(job: JobEvidence, top: ProcessKey) -> bool:
    living = [proc.stat(key.pid) for key, member in job.members.items() if member.alive]
    return all(found and proc.descends_from(found, top) for found in living)
