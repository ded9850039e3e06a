#!/usr/bin/env python3
"""Adds CPython releases to the table of offsets by which the probes walk their stacks.

    scripts/python_offsets.py PYTHON...

Each is an interpreter with its headers, or the folder that has its Python.h. Nothing that is
compiled is run, so the compiler (CC, or else cc) may be one for another processor. x86-64 and
arm64 share the table.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

TABLE = Path(__file__).resolve().parents[1] / "rankwatch/sources/python/offsets.json"
Entry = dict[str, dict[str, int]]

# The fields of struct python_layout in bpf/events.h: from which minor version, and their value.
LAYOUT: dict[str, dict[int, str]] = {
    "runtime_interpreters": {9: "offsetof(_PyRuntimeState, interpreters.head)"},
    "interpreter_next": {9: "offsetof(PyInterpreterState, next)"},
    "interpreter_threads": {
        9: "offsetof(PyInterpreterState, tstate_head)",
        11: "offsetof(PyInterpreterState, threads.head)",
    },
    "thread_next": {9: "offsetof(PyThreadState, next)"},
    "thread_id": {9: "offsetof(PyThreadState, thread_id)"},
    "thread_native_id": {9: "ABSENT", 11: "offsetof(PyThreadState, native_thread_id)"},
    "thread_frame": {
        9: "offsetof(PyThreadState, frame)",
        11: "offsetof(PyThreadState, cframe)",
        13: "offsetof(PyThreadState, current_frame)",
    },
    "cframe_frame": {9: "ABSENT", 11: "offsetof(_PyCFrame, current_frame)", 13: "ABSENT"},
    "frame_previous": {
        9: "offsetof(PyFrameObject, f_back)",
        11: "offsetof(_PyInterpreterFrame, previous)",
    },
    "frame_code": {
        9: "offsetof(PyFrameObject, f_code)",
        11: "offsetof(_PyInterpreterFrame, f_code)",
        13: "offsetof(_PyInterpreterFrame, f_executable)",
    },
    "frame_instruction": {
        9: "offsetof(PyFrameObject, f_lasti)",
        11: "offsetof(_PyInterpreterFrame, prev_instr)",
        13: "offsetof(_PyInterpreterFrame, instr_ptr)",
    },
    "frame_owner": {9: "ABSENT", 11: "offsetof(_PyInterpreterFrame, owner)"},
    "code_file": {9: "offsetof(PyCodeObject, co_filename)"},
    "code_name": {9: "offsetof(PyCodeObject, co_name)"},
    "code_first_line": {9: "offsetof(PyCodeObject, co_firstlineno)"},
    "code_lines": {
        9: "offsetof(PyCodeObject, co_lnotab)",
        10: "offsetof(PyCodeObject, co_linetable)",
    },
    "code_instructions": {9: "ABSENT", 11: "offsetof(PyCodeObject, co_code_adaptive)"},
    "code_first_traceable": {9: "ABSENT", 11: "offsetof(PyCodeObject, _co_firsttraceable)"},
    "object_type": {9: "offsetof(PyObject, ob_type)"},
    "bytes_size": {9: "offsetof(PyVarObject, ob_size)"},
    "bytes_data": {9: "offsetof(PyBytesObject, ob_sval)"},
    "string_length": {9: "offsetof(PyASCIIObject, length)"},
    "string_state": {9: "offsetof(PyASCIIObject, state)"},
    "string_ascii_data": {9: "sizeof(PyASCIIObject)"},
    "string_wide_data": {9: "sizeof(PyCompactUnicodeObject)"},
    "line_format": {9: "0", 10: "1", 11: "2"},
    # Only user space reads these.
    "interpreter_gc": {9: "offsetof(PyInterpreterState, gc)"},
    "gc_collecting": {9: "offsetof(struct _gc_runtime_state, collecting)"},
}
# Since 3.13 an interpreter publishes these, which follows changes in its patch releases.
PUBLISHED = {
    "runtime_interpreters": "runtime_state.interpreters_head",
    "interpreter_next": "interpreter_state.next",
    "interpreter_threads": "interpreter_state.threads_head",
    "thread_next": "thread_state.next",
    "thread_id": "thread_state.thread_id",
    "thread_native_id": "thread_state.native_thread_id",
    "thread_frame": "thread_state.current_frame",
    "frame_previous": "interpreter_frame.previous",
    "frame_code": "interpreter_frame.executable",
    "frame_instruction": "interpreter_frame.instr_ptr",
    "frame_owner": "interpreter_frame.owner",
    "interpreter_gc": "interpreter_state.gc",
    "gc_collecting": "gc.collecting",
    "free_threaded": "free_threaded",
}
HEADERS = """
#define Py_BUILD_CORE
#define ABSENT 0xFFFF
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <internal/pycore_runtime.h>
#include <internal/pycore_interp.h>
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#endif
"""


def evaluate(expressions: list[str], headers: str, include: str) -> list[int]:
    """Returns the values of constant expressions, which it has the compiler write into assembly."""
    notes = "".join(
        f'__asm__(".ascii \\"value %c0\\"" :: "i"((int)({each})));\n' for each in expressions
    )
    compiler = shlex.split(os.environ.get("CC", "cc"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "offsets.c").write_text(f"{headers}\nvoid note(void) {{\n{notes}}}\n")
        command = [*compiler, f"-I{os.path.abspath(include)}", "-S", "offsets.c", "-o", "offsets.s"]
        subprocess.run(command, cwd=folder, check=True)
        assembly = Path(folder, "offsets.s").read_text()
    return [int(each) for each in re.findall(r"value (\d+)", assembly)]


def measure(python: str) -> tuple[str, Entry]:
    ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('include'))"]
    include = python if os.path.isdir(python) else subprocess.check_output(ask, text=True).strip()
    (minor,) = evaluate(["PY_MINOR_VERSION"], "#include <patchlevel.h>", include)
    if minor < 9:
        sys.exit(f"{python} is older than 3.9")
    published = PUBLISHED if minor >= 13 else {}
    expressions = {
        ("layout", name): choices[max(since for since in choices if since <= minor)]
        for name, choices in LAYOUT.items()
        if name not in published
    } | {
        ("published_at", name): f"offsetof(_PyRuntimeState, debug_offsets.{field})"
        for name, field in published.items()
    }
    values = evaluate(list(expressions.values()), HEADERS, include)
    entry: Entry = {"layout": {}, "published_at": {}}
    for (part, name), value in zip(expressions, values, strict=True):
        entry[part][name] = value
    return f"3.{minor}", entry


def main(pythons: list[str]) -> None:
    if not pythons:
        sys.exit(__doc__)
    releases = json.loads(TABLE.read_text()) if TABLE.exists() else {}
    for python in pythons:
        release, entry = measure(python)
        if releases.setdefault(release, entry) != entry:
            sys.exit(f"{python} differs from the table's {release}; remove that to replace it")
        print(f"{python}: {release}")
    TABLE.write_text(json.dumps(releases, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
