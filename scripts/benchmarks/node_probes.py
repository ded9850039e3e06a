"""Prints by what percentage the service's probes slow a fork and exec, and the standard error.

They read the variables of every new program, so this runs as pid 1 of a namespace of its own.
"""

import os
import statistics
import sys
from contextlib import closing

from benchmarks.harness import Worker, standard_error
from rankwatch.sources.base import WatchFilter
from rankwatch.sources.bpf.source import BpfSource
from rankwatch.tracking.launchers import KEPT_VARIABLES, RANK_MARKERS

PAIRS = 100

assert os.getpid() == 1
changes = []
with closing(Worker(sys.executable, "-m", "benchmarks.bystander")) as bystander:
    for _ in range(PAIRS):
        with closing(
            BpfSource(WatchFilter(KEPT_VARIABLES, RANK_MARKERS, whole_node=True))
        ) as source:
            source.inspector.follow_system_calls(True)
            bystander.ask("exec")
            watched = bystander.ask("exec")
        bystander.ask("exec")
        changes.append(100 * (watched / bystander.ask("exec") - 1))
print(statistics.median(changes), standard_error(changes))
