"""A script that becomes a job's user, and then a program that may read that user's memory.

    demoting.py SECONDS UID GID GROUPS PROGRAM ARGUMENT...

The program keeps CAP_SYS_PTRACE alone. Yama asks for it, and a process that has it cannot be
traced by the user, who could otherwise take over a process in the daemon's cgroup.
It imports nothing of rankwatch, so as to start quickly.
"""

import ctypes
import os
import resource
import sys

_SYS_PTRACE = 19
_KEEP_CAPABILITIES, _NO_NEW_PRIVILEGES, _AMBIENT, _RAISE = 8, 38, 47, 2
_CAPABILITY_VERSION = 0x20080522
_MAX_HEAP = 1 << 30


def main(seconds: str, uid: str, gid: str, groups: str, *command: str) -> None:
    libc = ctypes.CDLL(None)

    def control(option: int, first: int, second: int = 0) -> None:
        if libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))):
            sys.exit(f"prctl {option} failed")

    # The daemon may not kill it from here on, and its exemption from OOM kills is inherited.
    libc.alarm(int(seconds))
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_HEAP, _MAX_HEAP))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    program = os.open(command[0], os.O_PATH)  # its folder may be closed to the user

    control(_NO_NEW_PRIVILEGES, 1)
    control(_KEEP_CAPABILITIES, 1)
    os.setgroups([int(group) for group in groups.split(",") if group])
    os.setresgid(int(gid), int(gid), int(gid))
    os.setresuid(int(uid), int(uid), int(uid))
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    if libc.capset(header, (ctypes.c_uint32 * 6)(*[1 << _SYS_PTRACE] * 3)):
        sys.exit("it lacks CAP_SYS_PTRACE")
    control(_AMBIENT, _RAISE, _SYS_PTRACE)
    os.execve(program, command, {})


if __name__ == "__main__":
    main(*sys.argv[1:])
