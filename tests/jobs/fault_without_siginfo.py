"""Gets a SIGSEGV as RHEL 8 sends it for a general protection fault: from the kernel, to the
current thread, and with no siginfo. Elsewhere only this helper of eBPF sends one so."""

import ctypes
import signal
import sys

from progress import report

from rankwatch.sources.bpf import syscalls
from rankwatch.sources.bpf.bcc import programs

SEND_SIGNAL_TO_THREAD, RUN_ONCE = 117, 10

code = programs.INSTRUCTION.pack(programs.MOVE, 1, 0, signal.SIGSEGV)
code += programs.INSTRUCTION.pack(programs.CALL, 0, 0, SEND_SIGNAL_TO_THREAD)
report("crashing")
syscalls.bpf(RUN_ONCE, (ctypes.c_uint32 * 1)(programs.load(code + programs.returning(0))))
sys.exit("the signal did not come")
