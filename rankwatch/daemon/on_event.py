"""The daemon's `on_event` setting."""

import logging
import os

from rankwatch.daemon.engine import Engine
from rankwatch.model.errors import BadRequest
from rankwatch.model.evidence import JobEvidence
from rankwatch.model.listings import EventRow
from rankwatch.system import manager
from rankwatch.system.hook import UNIT_PREFIX, Hook
from rankwatch.system.ownership import first_user_writable

log = logging.getLogger(__name__)


def check_author(settings_path: str) -> None:
    if os.geteuid() == 0 and (problem := first_user_writable([settings_path], [])):
        raise BadRequest(f"on_event would run as root, but {problem}")


def pass_events_on(engine: Engine, command: str) -> Hook:
    """Run the command for each event from now on."""
    in_own_unit = manager.is_supervised() and os.geteuid() == 0
    hook = Hook(command, lambda problem: log.warning("%s", problem), in_own_unit)

    def pass_on(_: int, event: EventRow) -> None:
        job = engine.tracker.jobs.get(event.job)
        if not job or not _is_the_hook(job):
            hook.submit(event)

    engine.announcer.subscribe(pass_on)
    return hook


def _is_the_hook(job: JobEvidence) -> bool:
    """Whether the job is the hook itself, whose failure would start it again."""
    units = (member.surroundings and member.surroundings.unit for member in job.members.values())
    in_its_unit = job.uid == 0 and any(unit and unit.startswith(UNIT_PREFIX) for unit in units)
    return in_its_unit or any(ancestor.key == job.node.watcher for ancestor in job.ancestors)
