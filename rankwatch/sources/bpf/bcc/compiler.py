"""Compiles the probes with bcc, prints their bytecode and exits, which frees the compiler.

The distribution's Python runs this file, so it keeps to Python 3.6 and imports nothing of ours.
"""

import contextlib
import ctypes
import os
import signal
import sys

_SET_PARENT_DEATH_SIGNAL = 1


def prefer_the_real_bcc() -> bool:
    """Whether there is one. pip may have put an unrelated package of that name ahead of it."""
    for folder in sys.path:
        if os.path.exists(os.path.join(folder, "bcc", "libbcc.py")):
            sys.path.insert(0, folder)
            return True
    return False


def give_way() -> None:
    """Makes this process end with the daemon, and be killed before a job if memory runs out."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def print_functions(source: str, *flags: str) -> None:
    from bcc import BPF, lib

    try:
        compiled = BPF(text='#include "' + source + '"\n', cflags=list(flags))
    except Exception:  # bcc has printed why, and raises nothing more specific
        sys.exit(1)
    count = lib.bpf_num_functions(compiled.module)
    names = [lib.bpf_function_name(compiled.module, index) for index in range(count)]
    for name in names:
        print("function", name.decode(), compiled.dump_func(name).hex())


if __name__ == "__main__":
    if not prefer_the_real_bcc():
        sys.exit("bcc is not installed")
    if sys.argv[1] != "--find":
        give_way()
        print_functions(*sys.argv[1:])
