"""Has the distribution's bcc compile the probes, in a process that is gone afterwards."""

import os
import re
import subprocess
import sys

from rankwatch.sources import proc
from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.bpf import prerequisites
from rankwatch.sources.bpf.bcc.features import Features
from rankwatch.sources.bpf.bcc.headers import macros_for
from rankwatch.sources.bpf.bcc.linking import Bytecode

SOURCE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "c", "rankwatch.bcc.c")
# It takes seconds, but minutes under emulation or on a node that thrashes.
COMPILE_DEADLINE = 480.0


def compile_probes(features: Features) -> Bytecode:
    headers, release = prerequisites.find_kernel_headers(), os.uname().release
    if not headers:
        raise TierUnavailable(
            f"this kernel's headers are not installed (package linux-headers-{release}"
            " or kernel-devel)"
        )
    python = prerequisites.find_bcc_python()
    if not python:
        raise TierUnavailable("bcc is not installed (package python3-bpfcc or python3-bcc)")
    macros = [
        f"POSSIBLE_CPUS={_possible_cpus()}",
        *macros_for(headers),
        *(f"KERNEL_HAS_{name.upper()}" for name, has in features._asdict().items() if has),
    ]
    arguments = [SOURCE, "-w", "-g0", *(f"-D{each}" for each in macros)]
    try:
        compiled = prerequisites.run_compiler(python, arguments, COMPILE_DEADLINE)
    except subprocess.TimeoutExpired:
        raise TierUnavailable(
            f"bcc did not compile the probes within {COMPILE_DEADLINE:.0f} s"
        ) from None
    except OSError as error:
        raise TierUnavailable(f"cannot run {python}: {error.strerror}") from None
    if os.environ.get("RANKWATCH_DEBUG"):
        sys.stderr.write(compiled.stderr.decode(errors="replace"))
    if compiled.returncode:
        raise TierUnavailable(f"bcc cannot compile the probes: {_complaint(compiled)}")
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
        return f"signal {-compiled.returncode} ended it"
    return said.rpartition("\n")[2] or f"it exited with {compiled.returncode}"


def _possible_cpus() -> int:
    listed = re.findall(rb"\d+", proc.read_file("/sys/devices/system/cpu/possible") or b"")
    if not listed:
        raise TierUnavailable("/sys is not mounted")
    return int(listed[-1]) + 1
