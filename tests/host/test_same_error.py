"""A real job and its real output get the same cause."""

import subprocess
import sys

import pytest

from support.processes import await_open, engine_of

SCRIPTS = {
    "gpu_fault": "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')",
    "interrupted": "raise KeyboardInterrupt",
    "segfault": "import ctypes; ctypes.string_at(8)",
}


@pytest.mark.parametrize(
    ("cause", "tier"),
    [
        ("gpu_fault", "libbpf"),
        ("interrupted", "libbpf"),
        ("interrupted", "procfs"),
        ("segfault", "procfs"),
    ],
)
def test_job_and_its_log_agree(host, request, cause, tier):
    if tier == "libbpf":
        request.getfixturevalue("ebpf")
    script, log = host.folder / "train.py", host.folder / "job.log"
    script.write_text(f"import sys; print(flush=True); sys.stdin.read()\n{SCRIPTS[cause]}")
    watch = ["rankwatch", "run", "--tier", tier, "--report", host.report_file, "--"]
    redirected = ["sh", "-c", 'exec "$@" 2>"$0"', log, sys.executable, "-X", "faulthandler", script]
    job = host.start(*watch, *redirected, stdin=subprocess.PIPE)
    job.read_line()
    if tier == "procfs":  # polling can miss the redirection of a short life
        await_open(engine_of(job.pid), log)
    job.process.stdin.close()
    live = host.report(job)["root_cause"]
    logged = host.ask("why", "--log", log, env={"RANKWATCH_STATE_DIR": str(host.folder / "none")})
    assert (live["cause"], logged["root_cause"]["cause"], logged["tier"]) == (cause, cause, None)
    assert live["confidence"] == "inferred"
