"""Has the distribution's bcc compile the probes against the kernel's headers, and links them.

C cannot ask whether a field exists, so the headers are searched for those that have come and gone.
A wrong answer here fails the compile, or leaves a figure unknown.
"""

import os
import re
import struct
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

from rankwatch.model.messages import msg
from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.bpf import prerequisites
from rankwatch.sources.bpf.bcc.programs import (
    CALL,
    INSTRUCTION,
    LOAD_WIDE,
    PSEUDO,
    Features,
    Subprogram,
    returning,
)
from rankwatch.sources.bpf.map_sizes import possible_cpus

_SIGNS = {
    "HAS_REAL_START_TIME": ("sched.h", r"u64\s+real_start_time;"),
    "HAS_ATOMIC_RSS": ("mm_types.h", r"struct mm_rss_stat\s+rss_stat;"),
    "HAS_RED_BLACK_MAPPINGS": ("mm_types.h", r"struct rb_root\s+mm_rb;"),
    "HAS_KERNFS_PARENT_UNDER_RCU": ("kernfs.h", r"\*__parent;"),
    "HAS_KERNEL_SIGINFO": ("signal_types.h", r"struct kernel_siginfo\b"),
    "HAS_OOM_CONSTRAINT": ("oom.h", r"enum oom_constraint\s+constraint;"),
    "HAS_USER_PROCESSES": ("sched/user.h", r"atomic_t\s+processes;"),
    "HAS_UCOUNT_RLIMITS": ("user_namespace.h", r"atomic_long_t\s+rlimit\["),
}

_NOTE = struct.Struct("<6I")

SOURCE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "c", "rankwatch.bcc.c")
# It takes seconds, but minutes under emulation or on a node that thrashes.
COMPILE_DEADLINE = 480.0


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


class MapShape(NamedTuple):
    kind: int
    key_size: int
    value_size: int
    entries: int
    flags: int


class Linked(NamedTuple):
    code: bytes
    subprograms: list[Subprogram]


class Bytecode:
    def __init__(self, functions: Mapping[str, bytes]) -> None:
        self._functions = functions
        self.maps: dict[str, MapShape] = {}
        self._names: dict[int, str] = {}
        self._arguments: dict[str, int] = {}
        for function, code in functions.items():
            kind, _, name = function.partition("_")
            if kind in ("map", "subprogram"):
                number, *facts = _NOTE.unpack_from(code)
                self._names[number] = name
                if kind == "map":
                    self.maps[name] = MapShape(*facts)
                else:
                    self._arguments[name] = facts[0]

    def has(self, program: str) -> bool:
        return program in self._functions

    def link(self, program: str, maps: Mapping[str, int], stubs: Mapping[str, int]) -> Linked:
        """Links a program with what it calls. A subprogram in `stubs` just returns that value."""
        code = bytearray(self._functions[program])
        starts: dict[str, int] = {}
        index = 0
        while (position := index * INSTRUCTION.size) < len(code):
            operation, registers, offset, constant = INSTRUCTION.unpack_from(code, position)
            index += 1
            if operation == LOAD_WIDE and registers & PSEUDO:
                constant = maps[self._names[constant]]
            elif operation == CALL and (name := self._names.get(constant)):
                if name not in starts:
                    starts[name] = len(code) // INSTRUCTION.size
                    code += returning(stubs[name]) if name in stubs else self._body_of(name)
                registers, constant = PSEUDO, starts[name] - index
            INSTRUCTION.pack_into(code, position, operation, registers, offset, constant)
        called = [Subprogram(start, self._arguments[name]) for name, start in starts.items()]
        return Linked(bytes(code), called)

    def _body_of(self, subprogram: str) -> bytes:
        return self._functions[f"body_{subprogram}"]


def compile_probes(features: Features) -> Bytecode:
    headers, release = prerequisites.find_kernel_headers(), os.uname().release
    if not headers:
        raise TierUnavailable(
            msg(
                "this kernel's headers are not installed (package linux-headers-{release} or "
                "kernel-devel)",
                release=release,
            )
        )
    python = prerequisites.find_bcc_python()
    if not python:
        raise TierUnavailable(msg("bcc is not installed (package python3-bpfcc or python3-bcc)"))
    macros = [
        f"POSSIBLE_CPUS={possible_cpus()}",
        *macros_for(headers),
        *(f"KERNEL_HAS_{name.upper()}" for name, has in features._asdict().items() if has),
    ]
    arguments = [SOURCE, "-w", "-g0", *(f"-D{macro}" for macro in macros)]
    try:
        compiled = prerequisites.run_compiler(python, arguments, COMPILE_DEADLINE)
    except subprocess.TimeoutExpired:
        raise TierUnavailable(
            msg(
                "bcc did not compile the probes within {seconds} s", seconds=round(COMPILE_DEADLINE)
            )
        ) from None
    except OSError as error:
        raise TierUnavailable(
            msg("cannot run {program}: {reason}", program=python, reason=error.strerror)
        ) from None
    if os.environ.get("RANKWATCH_DEBUG"):
        sys.stderr.write(compiled.stderr.decode(errors="replace"))
    if compiled.returncode:
        raise TierUnavailable(
            msg("bcc cannot compile the probes: {reason}", reason=_complaint(compiled))
        )
    # bcc prints notices of its own there too.
    functions = re.findall(
        r"function (\w+) ([0-9a-f]+)\n", compiled.stdout.decode(errors="replace")
    )
    return Bytecode({name: bytes.fromhex(code) for name, code in functions})


def _complaint(compiled: "subprocess.CompletedProcess[bytes]") -> str:
    said = compiled.stderr.decode(errors="replace").strip()
    if first_error := re.search(r"error: (.+)", said):
        return first_error[1]
    if compiled.returncode < 0:
        return msg("the compiler was killed by signal {number}", number=-compiled.returncode)
    return said.rpartition("\n")[2] or msg(
        "the compiler exited with status {code}", code=compiled.returncode
    )
