"""`rankwatch daemon`."""

import asyncio
import contextlib
import logging
import signal

from rankwatch.client.protocol import socket_path
from rankwatch.daemon.api.server import Listener, Server
from rankwatch.daemon.engine import Engine
from rankwatch.daemon.metrics import publish_metrics
from rankwatch.daemon.on_event import check_author, pass_events_on
from rankwatch.daemon.store_writer import FIRST_RETRY_DELAY, StoreWriter
from rankwatch.model.errors import BadRequest, NotFound, Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.messages import msg
from rankwatch.model.process import ProcessKey
from rankwatch.query.recovery import abandoned_job
from rankwatch.query.safe_diagnosis import report_on
from rankwatch.sources import proc
from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.config import read_settings_in_child, settings_path
from rankwatch.store import Locked, NoRoom, Replaced, Store, state_folder
from rankwatch.system import manager

log = logging.getLogger(__name__)

_LAST_EVENTS_DEADLINE = 5.0
_MAY_BE_UNANNOUNCED = 16
# No job waits for these, but none is watched meanwhile.
_LOCK_DEADLINE = 2.0
_STORE_DEADLINE = 30.0
_CLOSE_DEADLINE = 1.0
_WITHOUT_PROBES = "signal senders cannot be seen without eBPF"


async def serve(under: int | None, tier: str | None) -> None:
    """Watch the node, or the tree below `under`, and answer on the socket until stopped."""
    settings = read_settings_in_child()
    if settings.on_event:
        check_author(settings_path())
    top = _existing(under) if under else None
    listener = Listener(socket_path())
    writer = StoreWriter.for_folder(state_folder(), settings)
    error = await writer.open(_STORE_DEADLINE, _LOCK_DEADLINE)
    if error and not isinstance(error, Locked | NoRoom):  # which can pass
        raise error
    if error:
        log.warning("%s; answering from memory until that changes", error)
    abandoned = None if writer.problem else await _abandoned_jobs(writer)
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    try:
        engine = Engine(writer, settings, whole_node=not top, top=top, tier=tier)
    except TierUnavailable as error:
        raise BadRequest(
            msg("the {tier} tier is unavailable: {reason}", tier=tier, reason=error)
        ) from None

    conversations = Server(engine)
    if settings.metrics_file or settings.metrics_port:
        publish_metrics(conversations, settings)
    hook = pass_events_on(engine, settings.on_event) if settings.on_event else None
    if abandoned is None:
        engine.background.spawn(_close_abandoned_later(engine))
    for job in abandoned or []:
        if job.ended:
            _close(engine, job)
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
    await writer.close(_CLOSE_DEADLINE)
    if hook:
        hook.finish(_LAST_EVENTS_DEADLINE)


def _existing(pid: int) -> ProcessKey:
    found = proc.stat(pid)
    if not found or found.exited:
        raise NotFound(msg("there is no process {pid} to watch under", pid=pid))
    return found.key


async def _abandoned_jobs(writer: StoreWriter) -> list[JobEvidence] | None:
    """Return the unfinished jobs, and those whose end may not have been announced.

    None if the store cannot be read now.
    """

    def read(store: Store | None) -> list[JobEvidence]:
        assert store
        ids = [stored.report.job.id for stored in store.unfinished(None)]
        ended = store.last_ended_failures(_MAY_BE_UNANNOUNCED)
        jobs = (_unless_unreadable(store, job_id) for job_id in ids + ended)
        return [job for job in jobs if job and not (job.id in ended and job.announced)]

    try:
        return await writer.ask_store(read, _STORE_DEADLINE)
    except Unreachable:
        return None


def _unless_unreadable(store: Store, job_id: str) -> JobEvidence | None:
    try:
        return abandoned_job(store, job_id)
    except (Locked, Replaced):
        raise
    except Unreachable as error:
        log.warning("%s", error)
        return None


async def _close_abandoned_later(engine: Engine) -> None:
    """Close the jobs that have ended, once the store can be read. The others are watched anew."""
    jobs = None
    while jobs is None:
        await asyncio.sleep(FIRST_RETRY_DELAY)
        in_memory = {*engine.tracker.jobs, *engine.writer.unsaved}
        jobs = await _abandoned_jobs(engine.writer)
    for job in jobs:
        if job.ended and job.id not in in_memory:
            _close(engine, job)


def _close(engine: Engine, job: JobEvidence) -> None:
    engine.writer.save(job)
    engine.apply(engine.announcer.verdict(job, report_on(job)))


def _lies_under(job: JobEvidence, top: ProcessKey) -> bool:
    living = [proc.stat(key.pid) for key, member in job.members.items() if member.alive]
    return all(found and proc.descends_from(found, top) for found in living)
