"""rankwatch, as on Linux 7.0. With SKIPPED set, the kernel skips every probe that it may skip."""

import os
import sys

from rankwatch.cli import main
from rankwatch.sources.bpf import backup_probes
from rankwatch.sources.bpf.libbpf import BpfObject

SKIPPABLE = ("sched_process_fork", "sched_process_exec", "sched_process_exit", "sys_exit")
skipped = [f"on_{each}" for each in (*SKIPPABLE, "inet_sock_set_state") if "SKIPPED" in os.environ]
os.environ["RANKWATCH_CALL_PROBES"] = "tracepoint"
attach, detach = BpfObject.attach, BpfObject.detach

backup_probes.probes_can_be_preempted = lambda: True
BpfObject.attach = lambda self, name: name if name in skipped else attach(self, name)
BpfObject.detach = lambda self, link: link in skipped or detach(self, link)
BpfObject.times_skipped = lambda self, name: int(name == "on_sys_exit")
sys.exit(main(sys.argv[1:]))
