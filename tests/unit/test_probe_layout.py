"""layout.py mirrors bpf/events.h, as the compiler lays it out for BPF."""

import ctypes
import re
import subprocess
import sys

from rankwatch.sources.bpf import layout
from support.machine import CHECKOUT


def test_every_field_and_constant_matches(tmp_path):
    checks = []
    for name, value in vars(layout).items():
        if name.isupper():
            checks.append(f"{name} == {value}")
        elif isinstance(value, type) and hasattr(value, "_fields_"):
            struct = "struct " + re.sub(r"(?<=.)([A-Z])", r"_\1", value.__name__).lower()
            tail = (
                "+ TEXT_SIZE + MAX_PIECE"
                if name == "Text" or (name.endswith("Event") and hasattr(value, "text"))
                else ""
            )
            checks.append(f"sizeof({struct}) == {ctypes.sizeof(value)} {tail}")
            checks += [
                f"__builtin_offsetof({struct}, {field}) == {getattr(value, field).offset}"
                for field, _ in value._fields_
                if (value, field) != (layout.SelfCheck, "path")  # its text's bytes
            ]
    source = tmp_path / "layout.c"
    source.write_text(
        '#include "libbpf_loader.h"\n#include "events.h"\n'
        + "".join(f'_Static_assert({check}, "");\n' for check in checks)
    )
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding", "-c"]
    compiled = subprocess.run(
        [*compiler, f"-I{CHECKOUT}/bpf", source, "-o", tmp_path / "o"],
        capture_output=True,
        text=True,
    )
    assert (len(checks) > 60, compiled.returncode) == (True, 0), compiled.stderr
