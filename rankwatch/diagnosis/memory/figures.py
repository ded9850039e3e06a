"""The memory section of a finding."""

from collections.abc import Callable

from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.memory.holders import memory_at_death
from rankwatch.diagnosis.memory.patterns import MemoryPattern, files_of, surroundings_of
from rankwatch.model.history import excerpt
from rankwatch.model.memory import Surroundings
from rankwatch.model.process import SECOND
from rankwatch.model.report import (
    CgroupMemory,
    CgroupPoint,
    HostMemory,
    HostPoint,
    Memory,
    MemoryPoint,
)

Clock = Callable[[int], str]


def describe_memory(case: Case, when: Clock, points: int, in_full: bool) -> Memory:
    """`points` bounds each history. The cgroup's and the host's are given only `in_full`."""
    job, member = case.job, case.member
    memory = Memory(
        CgroupMemory(), HostMemory(), files=files_of(job, member) if member.seat else []
    )
    own = memory_at_death(member)
    if own:
        memory.anon, memory.file, memory.shmem = own.anon, own.file, own.shmem
        memory.swap, memory.peak = own.swap, max(own.peak, own.rss)
        memory.pinned = member.memory.pinned if member.memory else None
    if member.exit and member.exit.peak:
        memory.peak = max(memory.peak or 0, member.exit.peak)

    if member.role == "rank" or (member.seat and in_full):
        history = job.record_of(member).history
        memory.workers = history[-1].workers if history else None
        memory.history = [
            MemoryPoint(when(each.time), *each[1:]) for each in excerpt(history, points)
        ]
        if own and member.role == "rank" and (not history or own.time > history[-1].time):
            sizes = (own.anon, own.file, own.shmem, own.swap, memory.workers)
            memory.history.append(MemoryPoint(when(own.time), *sizes))

    if around := surroundings_of(job, member):
        _add_surroundings(memory, case, around)
        if in_full:
            of_cgroup = job.cgroup_histories.get(memory.cgroup.path or "", [])
            cgroup = [each for each in of_cgroup if each.time <= around.time]
            host = [each for each in job.host_history if each.time <= around.time]
            memory.cgroup.history = [
                CgroupPoint(when(each.time), *each[2:]) for each in excerpt(cgroup, points)
            ]
            memory.host.history = [
                HostPoint(when(each.time), *each[2:]) for each in excerpt(host, points)
            ]
    if member.oom_kill and member.oom_kill.victim_cgroup and not memory.cgroup.path:
        memory.cgroup = CgroupMemory(member.oom_kill.victim_cgroup, shared=True)
    if case.memory_pattern:
        _add_pattern(memory, case.memory_pattern)
    return memory


def _add_surroundings(memory: Memory, case: Case, around: Surroundings) -> None:
    host, end = around.host, case.member.exit
    memory.host = HostMemory(
        host.total, host.available, host.page_cache, host.swap_used, host.swap_total
    )
    if end and case.time:
        memory.sample_age = round(max(case.time - around.time, 0) / SECOND, 3)
    if group := around.cgroup:
        placement = case.job.record_of(case.member).placement
        shared = not (placement and placement.cgroup == group.path)
        memory.cgroup = CgroupMemory(
            group.path, shared, group.anon, group.page_cache, group.shmem,
            group.dirty, group.pressure, group.peak,
        )  # fmt: skip
    if tightest := around.tightest:
        memory.limit, memory.limit_cgroup = tightest.limit, tightest.path
        memory.limit_usage, memory.limit_page_cache = tightest.usage, tightest.page_cache


def _add_pattern(memory: Memory, pattern: MemoryPattern) -> None:
    shortage = pattern.shortage
    reading = pattern.around and pattern.around.limit_at(shortage.cgroup)
    memory.limit = memory.host.total if shortage.scope == "host" else shortage.limit
    memory.limit_cgroup, memory.limit_usage = shortage.cgroup, shortage.usage
    memory.limit_page_cache = reading.page_cache if reading else None
    if pattern.own and pattern.own.member.seat == pattern.victim.seat:
        memory.workers, memory.growth = pattern.own.workers, pattern.growth
    memory.holders, memory.pattern = pattern.holders, pattern.pattern
