"""Records what the daemon has found out about a job, or has done with it."""

from rankwatch.model import job_events
from rankwatch.model.evidence import LinkHistory
from rankwatch.model.messages import msg
from rankwatch.model.report import Placement
from rankwatch.tracking.clusters import record_pod
from rankwatch.tracking.memory import record_holders
from rankwatch.tracking.output_owner import assign_output, assign_progress
from rankwatch.tracking.requests import NameUser, Request, Save, SaveDetails

_MAX_DOWNS = 16


def record_job_event(event: job_events.JobEvent) -> list[Request]:
    """Record the event in its job's evidence, and return the requests that follow from it."""
    job = event.job
    match event:
        case job_events.FaultNamed():
            event.trap.code = event.code
            return [SaveDetails(job)]
        case job_events.PodDescribed():
            return record_pod(event)
        case job_events.LeftoversFound():
            job.left_files = event.files
            return [SaveDetails(job)]
        case job_events.SharedMemorySeen():
            job.shared_memory_device = event.device
            job.shared_memory_was_full |= event.is_full
        case job_events.LinkDownsRead():
            return [Save(job)] if _record_links(event) else []
        case job_events.MemoryHoldersFound():
            record_holders(job, event.holders)
            if event.after_kill:
                others = (other for holders in job.censuses for other in holders.neighbours)
                return [*(NameUser(job, other.process.uid) for other in others), SaveDetails(job)]
        case job_events.OutputFollowed():
            job.written_at = event.written_at
            if event.progress and job.living_ranks:
                assign_progress(job, event.progress, event.writers)
        case job_events.OutputRead():
            assign_output(job, event.transcripts, event.writers)
            return [Save(job)]
        case job_events.HookRecordsRead() if member := job.members.get(event.key):
            if (member.recorded, member.stacks) != (event.exceptions, event.crash):
                member.recorded, member.stacks = list(event.exceptions), list(event.crash)
                return [Save(job)]
        case job_events.DumpsRead():
            for key in event.dumps.keys() & job.members.keys():
                # The lists of ranks can be long, and each rank's own groups tell the same.
                job.members[key].dump = event.dumps[key].replace(members={})
            return [Save(job)]
        case job_events.Placed():
            record = job.record_of(event.rank)
            too_late = Placement(False, msg("it ended before it could be moved"))
            record.placement = event.placement or record.placement or too_late
        case job_events.UserNamed():
            is_correction = job.user_names.get(event.uid, event.name) != event.name
            job.user_names[event.uid] = event.name
            return [SaveDetails(job)] if is_correction else []
        case job_events.EarlierDeathsFound() if event.deaths != job.earlier_deaths:
            job.earlier_deaths = event.deaths
            return [SaveDetails(job)]
        case job_events.Announced():
            job.announced = event.verdict
        case job_events.StallAnnounced():
            job.announced_stall = event.stall
        case job_events.Saved():
            job.saved_at = event.time
        case job_events.WatcherLeft():
            job.watcher_left = True
            return [SaveDetails(job)]
    return []


def _record_links(event: job_events.LinkDownsRead) -> bool:
    """Return whether a port has gone down since the last reading. A counter can also be reset."""
    went_down = False
    for name, count in event.counts.items():
        history = event.job.link_histories.setdefault(name, LinkHistory(count))
        if count > history.counter:
            history.times += count - history.counter
            history.downs, went_down = [*history.downs, event.time][-_MAX_DOWNS:], True
        history.counter = count
    return went_down
