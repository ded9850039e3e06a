"""Finds how a job's command has died before, also in jobs that are still to be saved."""

from collections.abc import Container

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.job_events import EarlierDeathsFound
from rankwatch.model.lookup import MAX_PAST_DEATHS, PastDeath, deaths_of_others
from rankwatch.model.report import Report
from rankwatch.model.signature import command_signature
from rankwatch.store import Store, death_in

Deaths = dict[str | None, dict[str, PastDeath]]  # by signature and job, the oldest first


class EarlierDeaths:
    """Keeps the deaths between two reads of the store, so that a job is diagnosed only once."""

    def __init__(self) -> None:
        self.awaiting: dict[str, JobEvidence] = {}
        self._known: Deaths = {}

    def wanted(self) -> set[str | None]:
        return set(map(command_signature, self.awaiting.values()))

    def update(self, stored: Deaths, unsaved: Container[str] = ()) -> None:
        """Keep only the commands in `stored`, with the deaths that the store still lacks."""
        for signature, deaths in stored.items():
            known = self._known.get(signature, {})
            deaths.update((job, death) for job, death in known.items() if job in unsaved)
        self._known = stored

    def add(self, job: JobEvidence, report: Report) -> None:
        if not self._known or not (death := death_in(report)):
            return
        if (signature := command_signature(job)) and signature in self._known:
            deaths = self._known[signature]
            deaths[job.id] = death
            while len(deaths) > MAX_PAST_DEATHS + 1:  # one may be that of the job that asks
                del deaths[next(iter(deaths))]

    def take(self, job: JobEvidence) -> list[EarlierDeathsFound]:
        """Return the answer that the job awaits, if its command's deaths have been read."""
        if job.id not in self.awaiting or (signature := command_signature(job)) not in self._known:
            return []
        del self.awaiting[job.id]
        deaths = deaths_of_others(self._known[signature], job.id)
        return [EarlierDeathsFound(job, deaths)] if deaths else []


def read_deaths(store: Store, signatures: set[str | None]) -> Deaths:
    """In the store's thread."""
    return {each: store.deaths_by_job(each) if each else {} for each in signatures}
