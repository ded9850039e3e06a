"""Checks that the headers fit the running kernel, with bpf/self_check.c."""

import os
import resource
import threading
from ctypes import c_uint32

from rankwatch.sources import proc
from rankwatch.sources.bpf import layout
from rankwatch.sources.bpf.loader import Probes

SELF_CHECK_PROBE = "on_self_check"
_SLOT = c_uint32(0)


def reads_this_process_rightly(probes: Probes) -> bool:
    found = proc.stat(os.getpid())
    if not found:
        return False
    check = layout.SelfCheck(thread=threading.get_native_id())
    check.process.key.pid = found.key.pid
    probes.map("settings").update(_SLOT, layout.Settings(proc.pid_namespace("self")))
    probes.map("checked").update(_SLOT, check)
    link = probes.attach(SELF_CHECK_PROBE)
    probes.map("checked").lookup(_SLOT, check)  # any system call sets it off
    probes.detach(link)
    # Inside a chroot the kernel's path is the longer one. It has the innermost component first.
    path = b"\0".join(reversed(os.readlink(b"/proc/self/exe").split(b"/")[1:]))
    return (
        (check.process.key.pid, check.process.key.start) == (found.key.pid, found.key.start)
        and check.process.uid == os.getuid()
        and check.start_stack == found.start_stack
        and check.file_limit == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        and bytes(check.path).startswith(path)
    )
