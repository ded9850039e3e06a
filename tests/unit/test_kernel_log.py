import os
import socket
from pathlib import Path

from rankwatch.model.process import OomLogEntry
from rankwatch.sources.kernel_log import KernelLog, OomLogParser, kernel_message

KILLED = "Killed process 42 (python) total-vm:900kB, anon-rss:500kB, file-rss:1kB, shmem-rss:0kB"
SUMMARY = "oom-kill:constraint=CONSTRAINT_{},nodemask=(null),cpuset=/,mems_allowed=0-1,{},task_memcg=/a/b,task={},pid=42,uid=0"  # noqa: E501


def entries(*lines):
    parser = OomLogParser()
    return [entry for line in lines if (entry := parser.parse(line))]


def test_cgroup_kill_has_its_limit():
    assert entries(
        "memory: usage 2048kB, limit 2048kB, failcnt 9",
        "swap: usage 0kB, limit 64kB, failcnt 0",
        SUMMARY.format("MEMCG", "oom_memcg=/a", "python"),
        f"Memory cgroup out of memory: {KILLED}",
    ) == [OomLogEntry(42, "cgroup", "/a", 2 << 20)]


def test_name_of_a_task_cannot_forge_the_line():
    forged = SUMMARY.format("NONE", "global_oom", ",pid=7,uid=0")
    assert entries(forged, f"Out of memory: {KILLED}") == [OomLogEntry(42, "host")]


def test_without_the_summary_only_what_the_prefix_proves_is_known():
    assert entries(f"Memory cgroup out of memory: {KILLED}") == [OomLogEntry(42, "cgroup")]
    assert entries(f"Out of memory: {KILLED}") == [OomLogEntry(42, None)]


def test_records_are_unescaped_and_those_of_processes_ignored():
    assert kernel_message(rb"3,9,1,-;a\x5cx2db" + b"\n KEY=value\n") == r"a\x2db"
    assert kernel_message(f"12,9,1,-;Out of memory: {KILLED}\n".encode()) is None


def test_xids_as_a_kernel_really_logged_them(monkeypatch):
    """From Linux 6.1, through support/driver_log.c. The second Xid is the rest of a split line."""
    records = Path(__file__).with_name("driver_log.kmsg").read_bytes().splitlines(keepends=True)
    assert [b",c;NVRM: Xid" in record for record in records] == [True, False, False, True, True]
    drill = b"12,494,89600000,-;NVRM: Xid (PCI:0000:3b:00): 48, a drill\n"
    kmsg, kernel = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with kmsg, kernel:
        for record in [*records, drill]:
            kernel.send(record)
        kmsg.setblocking(False)
        with monkeypatch.context() as patch:
            patch.setattr(os, "open", lambda *_: kmsg.fileno())
            patch.setattr(os, "lseek", lambda *_: 0)
            log = KernelLog()
        found = [(event.incident.xid, event.incident.pid) for event in log.read()]
    assert found == [(43, 1814139), (79, None), (48, None)]
