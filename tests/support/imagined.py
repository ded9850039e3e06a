"""Reports on jobs larger and longer than a test can run, diagnosed from made-up readings."""

import time

from rankwatch.diagnosis import diagnose
from rankwatch.model.events import Measured
from rankwatch.model.evidence import JobEvidence, Member, RankSlot, RankValues, SlotRecord
from rankwatch.model.memory import CgroupReading, HostReading, Surroundings
from rankwatch.model.process import SECOND, OomKill, Process, ProcessExit, ProcessKey, ProcessMemory
from rankwatch.sources.node import this_node
from rankwatch.tracking.memory import record_memory

GIB = 1 << 30


def imagined_report(ranks, seconds=2400, killed=None, job_id="1a2b3c4d5e6f"):
    """They fill a limit of 8 GiB a rank: all creep, and `killed` leaps in the last 20 s."""
    node, limit = this_node("libbpf"), 8 * GIB * ranks
    node.clock_offset = time.time_ns() - (seconds + 1) * SECOND
    job = JobEvidence(job_id, node, 0, "torchrun", node.clock_offset)
    for number in range(ranks):
        key = ProcessKey(4_000_000 + number, 1)
        seat = RankSlot(RankValues("torchrun", number, ranks), 0, key)
        process = Process(key, 0, "python", "python")
        job.members[key] = Member(process, "rank", seat, ["python", "train.py"])
        job.seats[key] = SlotRecord()

    def held(number, second):
        leap = max(second - seconds + 20, 0) / 20 * 2 * ranks**0.5 if number == killed else 0
        return int((min(second / 60, 1) * (4.3 + number % 8 / 10) + second / seconds + leap) * GIB)

    last_minute = range(max(seconds - 60, 0), seconds + 1, 10)
    for second in sorted({*range(0, seconds, seconds // 12), *last_minute}):
        now, sizes = (1 + second) * SECOND, [held(number, second) for number in range(ranks)]
        group = CgroupReading("/train.slice", sum(sizes) + GIB, limit, sum(sizes), GIB, 0)
        host = HostReading(4 * limit, 4 * limit - sum(sizes), GIB, 0, 0)
        around = Surroundings(now, host, group, [group])
        for member, size in zip(job.members.values(), sizes, strict=True):
            own = ProcessMemory(now, size, 0, 0, 0, size)
            record_memory(job, member, Measured(member.key, own, around))
    if killed is not None:
        victim = job.members[ProcessKey(4_000_000 + killed, 1)]
        victim.oom_kill = OomKill(now, "cgroup", False, "/train.slice", limit, limit)
        victim.exit = ProcessExit(now + 1, 9)
    return diagnose(job)
