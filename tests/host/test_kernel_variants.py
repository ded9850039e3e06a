"""The probes with the structures of kernels that no guest runs, as tests/kernels declares them.

Nothing is attached with those layouts. Probes that the host's kernel refuses are left out.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jobs.await_interpreters import DESCRIBE

from rankwatch.sources.bpf import call_probes, libbpf, prerequisites, syscalls
from rankwatch.sources.bpf.bcc import programs
from rankwatch.sources.bpf.bcc.compiling import macros_for
from rankwatch.sources.bpf.loader import OPTIONAL_PROBES, SYSTEM_CALL_PROBE
from rankwatch.sources.bpf.source import PROBES
from support.reports import root_cause

CHECKOUT = Path(__file__).parents[2]
KERNELS = sorted(CHECKOUT.glob("tests/kernels/*.c"))
COUNT_OFFSET = 0x1238
COMPILER = [sys.executable, "-m", "ziglang", "clang", "-target", "bpfel", "-nostdinc"]
# What bcc and the kernel's other headers declare.
BCC_PRELUDE = """
#define NULL ((void *)0)
u64 bpf_pseudo_fd(u64, u64), bpf_ktime_get_ns(void);
u64 bpf_get_current_pid_tgid(void), bpf_get_current_task(void);
"""

each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda path: path.stem)


class OpenOptions(ctypes.Structure):
    _fields_ = [("size", ctypes.c_size_t), ("unset", ctypes.c_void_p * 5), ("btf", ctypes.c_char_p)]


def compile_c(*arguments):
    command = [*COMPILER, f"-DCOUNT_OFFSET={COUNT_OFFSET}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def loaded_with(btf):
    """Loads the probes, and yields a function that gives a program's descriptor."""
    library = libbpf.library()
    options = OpenOptions(ctypes.sizeof(OpenOptions), btf=os.fsencode(btf))
    probes = library.bpf_object__open_file(os.fsencode(PROBES), ctypes.byref(options))
    assert probes and not library.libbpf_get_error(probes)

    def program(name):
        return library.bpf_object__find_program_by_name(probes, name.encode())

    # The probe on sys_exit has all the code of those on single calls.
    refused = OPTIONAL_PROBES if prerequisites.forbids_function_probes() else ()
    for name in (*call_probes.PROGRAMS["fexit"], *refused):
        library.bpf_program__set_autoload(program(name), False)
    try:
        assert library.bpf_object__load(probes) == 0, "RANKWATCH_DEBUG=1 shows why"
        yield lambda name: library.bpf_program__fd(program(name))
    finally:
        library.bpf_object__close(probes)


def constants_in(program):
    """Returns those of the instructions that the verifier has kept."""
    code = ctypes.create_string_buffer(1 << 20)
    description = (ctypes.c_uint64 * 5)(0, 0, len(code) << 32, 0, ctypes.addressof(code))
    request = program | ctypes.sizeof(description) << 32, ctypes.addressof(description)
    syscalls.bpf(DESCRIBE, (ctypes.c_uint64 * 2)(*request))
    return {constant for *_, constant in programs.INSTRUCTION.iter_unpack(code)}


@each_kernel
@pytest.mark.usefixtures("ebpf")
def test_probes_load_with_its_btf(kernel, tmp_path):
    # A type gets into BTF only if something has that type.
    text = kernel.read_text() + kernel.with_name("common.h").read_text()
    types = re.findall(r"^((?:struct|enum) \w+) \{", text, re.M)
    source, btf = tmp_path / "types.c", tmp_path / "types.o"
    source.write_text("".join(f"{each} used_{index};\n" for index, each in enumerate(types)))
    compile_c("-include", kernel, "-g", "-c", source, "-o", btf)
    with loaded_with(btf) as descriptor_of:
        # This field is optional, so the probes would load without having found it.
        assert COUNT_OFFSET in constants_in(descriptor_of(SYSTEM_CALL_PROBE))


@each_kernel
def test_sources_for_bcc_compile_with_its_headers(kernel, tmp_path):
    declarations = "#ifndef DECLARED\n#define DECLARED\n{}{}#endif\n".format(
        compile_c("-DONLY_HEADERS", "-E", "-P", "-dD", kernel), BCC_PRELUDE
    )
    included = re.findall(r"#include <(.+)>", (CHECKOUT / "bpf/bcc_headers.h").read_text())
    for name in (*included, "linux/mm_types.h", "linux/kernfs.h", "linux/signal_types.h"):
        header = tmp_path / "include" / name
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(declarations)
    macros = [f"-D{name}" for name in ("POSSIBLE_CPUS=2", *macros_for(str(tmp_path)))]
    source = CHECKOUT / "bpf/rankwatch.bcc.c"
    compile_c("-fsyntax-only", "-w", f"-I{tmp_path}/include", *macros, source)


@pytest.mark.usefixtures("ebpf")
def test_fault_without_siginfo_is_a_crash(host):
    job = host.watch(*host.job("fault_without_siginfo"))
    (crashing,) = job.expect("crashing").values()
    finding = root_cause(host.report(job), "segfault", crashing["pid"])
    assert finding["confidence"] == "observed"
    assert (finding["fault"]["code"], finding["fault"]["address"]) == ("SI_KERNEL", None)
