"""The cgroup in which a rank starts, and the names of what placement adds below it."""

import re

from rankwatch.model.record import Record

CGROUP_ROOT = "/sys/fs/cgroup"
REST = "rest"
JOB_SLICE = re.compile(r"job-([0-9a-f]{16})\.slice")


class OriginalCgroup(Record):
    path: str
    unified: bool = True
    in_container: bool = False
    controllers: list[str] = []
    has_own_children: bool = False  # cgroups below it that placement did not make
    own_limits: list[str] = []  # the files that are set
    local_events: bool = False  # memory.events leaves out descendants
    oomd_monitors: bool = False
    properties: dict[str, list[str]] | None = None  # the unit's; None if systemd did not say


def job_slice(job: str) -> str:
    return f"job-{job}.slice"


def rank_cgroup(home: str, job: str, rank: int) -> str:
    return f"{home}/{job_slice(job)}/rank-{rank}"


def home_of(cgroup: str) -> str:
    """The cgroup itself, unless it is one that placement made."""
    added = rf"(.+\.(?:scope|service))/(?:{REST}|{JOB_SLICE.pattern}/rank-\d+)"
    match = re.fullmatch(added, cgroup)
    return match[1] if match else cgroup
