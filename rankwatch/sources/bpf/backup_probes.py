"""Attaches the second copies of probes that the kernel may skip; see bpf/backup_probes.h."""

import os
import re
from ctypes import c_uint32, c_uint64

from rankwatch.sources.bpf.loader import SYSTEM_CALL_PROBE, Probes

_OF_PROCESSES = ("on_sched_process_fork", "on_sched_process_exec")
_ALWAYS_GUARDED = (*_OF_PROCESSES, "on_inet_sock_set_state")


def backup_of(probe: str) -> str:
    return probe.replace("on_", "backup_", 1)


BACKUP_PROBES = tuple(map(backup_of, (*_ALWAYS_GUARDED, SYSTEM_CALL_PROBE)))


def probes_can_be_preempted() -> bool:
    """Whether the kernel can preempt a running probe. No field or symbol tells."""
    major = re.match(r"\d+", os.uname().release)
    return bool(major and int(major[0]) >= 7)


class BackupProbes:
    """Each has to be attached after its probe. Does nothing where they are not loaded."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._lost = 0

    def attach(self) -> None:
        for probe in _ALWAYS_GUARDED if self._probes.has_backup_probes else ():
            self._probes.attach(backup_of(probe))

    def lost(self) -> int:
        """How many forks and execs, of any process, neither copy has seen."""
        if not self._probes.has_backup_probes:
            return 0
        skipped = sum(map(self._probes.times_skipped, _OF_PROCESSES))
        made_up_for = c_uint64()
        self._probes.map("backups_used").lookup(c_uint32(0), made_up_for)
        # A backup probe may be about to run, which is no loss unless one has been skipped too.
        also_skipped = sum(self._probes.times_skipped(backup_of(probe)) for probe in _OF_PROCESSES)
        self._lost = max(self._lost, min(skipped - made_up_for.value, also_skipped))
        return self._lost
