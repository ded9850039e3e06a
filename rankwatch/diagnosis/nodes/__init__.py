"""Many nodes' reports into one."""

from rankwatch.diagnosis.nodes.matching import (
    Match,
    could_be_one_job,
    find_job,
    gather_job,
    job_around,
)
from rankwatch.diagnosis.nodes.merging import merge
from rankwatch.diagnosis.nodes.node_report import check_times, condense

__all__ = [
    "Match",
    "check_times",
    "condense",
    "could_be_one_job",
    "find_job",
    "gather_job",
    "job_around",
    "merge",
]
