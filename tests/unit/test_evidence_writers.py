"""Only `tracking/` changes a job's evidence. Everything else gives the tracker an event."""

import pytest

from support.evidence_writes import Program
from support.machine import CHECKOUT

TRACKING = "rankwatch.tracking"
ENTRY_POINTS = {"Tracker", "close_abandoned"}
LIBRARY = {
    f"{TRACKING}.notes": """
def note(job: JobEvidence): job.gpu_note = "x"
def note_twice(job: JobEvidence): note(job)
def has_note(job: JobEvidence): return bool(job.gpu_note)
class Notes:
    def clear(self, job: JobEvidence): job.warnings.clear()
class Tracker:
    def apply(self, event): note(event.job)
""",
    "rankwatch.model.helpers": """
class JobEvidence:
    def current_ranks(self) -> list[Member]: ...
class Request:
    job: JobEvidence
    rank: Member
    time: int
def grow(history, sample): history.append(sample)
def launcher_of(job: JobEvidence) -> Member: ...
""",
}


def writes_in(code, package):
    function = f"async def f(job: JobEvidence, request: Request, key, unknown):\n    {code}"
    program = Program({**LIBRARY, f"rankwatch.{package}.new": function})
    return program.writes_outside(TRACKING, ENTRY_POINTS)


def test_no_other_package_writes_evidence():
    files = (CHECKOUT / "rankwatch").rglob("*.py")
    sources = {
        ".".join(file.relative_to(CHECKOUT).with_suffix("").parts): file.read_text()
        for file in files
    }
    program = Program(sources)
    assert program.writes_outside(TRACKING, ENTRY_POINTS) == []
    tracking = [module for module in sources if module.startswith(TRACKING)]
    assert {"Tracker", "assign_output", "follow", "warn"} <= program.writers_in(tracking)


@pytest.mark.parametrize("package", ["daemon", "diagnosis"])
@pytest.mark.parametrize(
    "code",
    [
        "job.ended = True",
        "job.shared_memory_was_full |= True",
        "job.saved_at: int = 1",
        "key, job.announced = 1, 2",
        "del job.rhythm",
        "job.node.lease = 1",
        "job.user_names[1] = 'a'",
        "job.members[key].exit = None",
        "job.members.get(key).exit.time = 1",
        "del job.members[key]",
        "job.warnings[:] = []",
        "job.warnings.append(1)",
        "job.frameworks.sort()",
        "job.user_names.update({})",
        "job.members.pop(key)",
        "job.silences.setdefault(0, None)",
        "list(map(job.frameworks.remove, key))",
        "setattr(job, key, 1)",
        "vars(job)[key] = 1",
        "grow(job.host_history, 1)",
        "names = job.user_names; names[1] = 'a'",
        "names = job.user_names; names |= {1: 'a'}",
        "for rank in job.current_ranks: rank.time = 1",
        "for _, member in sorted(job.members.items()): member.signals.clear()",
        "[rank for rank in job.with_role('rank')][0].signals[0].time = 1",
        "if end := next(iter(job.members.values())).exit: end.time = 1",
        "launcher_of(job).exit.time = 1",
        "request.rank.exit.time = 1",
        "unknown.job.node.host = 'a'",
        "unknown.watcher_left = True",
        "job.replace().members.clear()",
        "JobEvidence.from_dict(unknown).started = 1",
        "def later(): job.ended = True",
        "from rankwatch.tracking.notes import note",
        "from rankwatch.tracking.notes import note_twice as harmless",
        "from rankwatch.tracking.notes import Notes",
        "from rankwatch.tracking import notes; notes.note(job)",
        "import rankwatch.tracking.notes; rankwatch.tracking.notes.note(job)",
    ],
)
def test_scan_finds_each_form_of_write(code, package):
    assert [write.line for write in writes_in(code, package)] == [2]


@pytest.mark.parametrize(
    "code",
    [
        "request.time = 1",
        "ranks = list(job.members.values()); ranks.sort(); ranks.pop()",
        "ranks = {key: job.members[key]}; ranks[key] = None",
        "copy = job.replace(); copy.ended = True",
        "started = job.started; started += 1",
        "grow(job.host_history[:], 1)",
        "from rankwatch.tracking.notes import Tracker, has_note",
    ],
)
def test_scan_allows_reads_and_copies(code):
    assert writes_in(code, "daemon") == []
