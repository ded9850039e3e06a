"""The memory section of a finding."""

from rankwatch.diagnosis.case import Case
from rankwatch.diagnosis.oom import find_shortage
from rankwatch.model.report import CgroupMemory, HostMemory, Memory


def describe_memory(case: Case) -> Memory:
    member = case.member
    memory = Memory(CgroupMemory(), HostMemory())
    # What the probe read at the fatal signal; later, the kernel has begun to free it.
    if own := (case.fatal and case.fatal.memory) or member.memory:
        memory.anon, memory.file, memory.shmem = own.anon, own.file, own.shmem
        memory.swap, memory.peak = own.swap, max(own.peak, own.rss)
    if member.exit and member.exit.peak:
        memory.peak = max(memory.peak or 0, member.exit.peak)

    family = case.job.seated(member.seat) if member.seat and not member.surroundings else [member]
    if around := next((each.surroundings for each in family if each.surroundings), None):
        host = around.host
        memory.host = HostMemory(
            host.total, host.available, host.page_cache, host.swap_used, host.swap_total
        )
        if group := around.cgroup:
            memory.cgroup = CgroupMemory(
                group.path, True, group.anon, group.page_cache, group.shmem
            )
        if tightest := around.tightest:
            memory.limit, memory.limit_cgroup = tightest.limit, tightest.path
            memory.limit_usage = tightest.usage

    if member.oom_kill and not memory.cgroup.path:
        memory.cgroup = CgroupMemory(member.oom_kill.victim_cgroup, shared=True)
    if shortage := find_shortage(member):
        memory.limit = memory.host.total if shortage.scope == "host" else shortage.limit
        memory.limit_cgroup, memory.limit_usage = shortage.cgroup, shortage.usage
    return memory
