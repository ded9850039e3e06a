"""Finds out which of the fields that have come and gone a kernel's headers declare.

C cannot ask that. A wrong answer here fails the compile, or leaves a figure unknown.
"""

import os
import re

_SIGNS = {
    "HAS_ATOMIC_RSS": ("mm_types.h", r"struct mm_rss_stat\s+rss_stat;"),
    "HAS_RED_BLACK_MAPPINGS": ("mm_types.h", r"struct rb_root\s+mm_rb;"),
    "HAS_KERNFS_PARENT_UNDER_RCU": ("kernfs.h", r"\*__parent;"),
    "HAS_KERNEL_SIGINFO": ("signal_types.h", r"struct kernel_siginfo\b"),
    "HAS_OOM_CONSTRAINT": ("oom.h", r"enum oom_constraint\s+constraint;"),
    "HAS_UCOUNT_RLIMITS": ("user_namespace.h", r"atomic_long_t\s+rlimit\["),
}


def macros_for(build: str) -> list[str]:
    return [
        name for name, (header, sign) in _SIGNS.items() if re.search(sign, _text(build, header))
    ]


def _text(build: str, header: str) -> str:
    # Debian and SUSE keep what all flavours share in a second folder.
    for folder in (build, os.path.join(os.path.dirname(build), "source")):
        try:
            with open(f"{folder}/include/linux/{header}", errors="replace") as file:
                return file.read()
        except OSError:
            continue
    return ""
