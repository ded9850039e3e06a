"""Finds how a job's command has died before, also in jobs that are only now being saved."""

from rankwatch.model.evidence import JobEvidence
from rankwatch.model.job_events import EarlierDeathsFound
from rankwatch.model.lookup import PastDeath, deaths_of_others
from rankwatch.model.signature import command_signature
from rankwatch.store import Store, WholeJob, death_in


class EarlierDeaths:
    """For one round of saving, in which each job is then diagnosed and written only once."""

    def __init__(self, jobs: dict[str, JobEvidence]) -> None:
        self.jobs = jobs
        self._signatures = {job.id: command_signature(job) for job in jobs.values()}
        self._deaths: dict[str | None, dict[str, PastDeath]] = {}  # by signature and job

    def read(self, store: Store) -> None:
        """In the store's thread."""
        wanted = filter(None, set(self._signatures.values()))
        self._deaths = {signature: store.deaths_by_job(signature) for signature in wanted}

    def add(self, whole: WholeJob) -> None:
        report = whole.job.report
        if whole.signature in self._deaths and (death := death_in(report)):
            self._deaths[whole.signature][report.job.id] = death

    def of(self, job_id: str) -> list[EarlierDeathsFound]:
        known = self._deaths.get(self._signatures.get(job_id), {})
        deaths = deaths_of_others(known, job_id)
        return [EarlierDeathsFound(self.jobs[job_id], deaths)] if deaths else []
