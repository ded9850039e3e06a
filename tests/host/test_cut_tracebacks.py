"""Python prints only the innermost 1,000 frames, or as many as `sys.tracebacklimit` says."""

import signal
import sys

import pytest

from support.reports import root_cause

TRAIN = """
import os, signal, sys
sys.path.append(sys.argv[2])
from progress import report

def deep(depth): return deep(depth - 1) if depth else 1 / 0
def left(depth): return right(depth - 1) if depth else 1 / 0
def right(depth): return left(depth)
def load(): return read()
def read(): return 1 / 0

sys.setrecursionlimit(10**5)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
# Without probes, ranks that end within one poll cannot be told apart as authors.
if os.environ["RANK"] == "0": sys.exit()
report("ready")
signal.sigwait([signal.SIGUSR1])
exec(sys.argv[1])
"""
full = pytest.mark.full


@pytest.fixture(params=["libbpf", "procfs"])
def tier(request):
    if request.param == "libbpf":
        request.getfixturevalue("ebpf")
    return request.param


def ending_of_rank_1(host, tier, ending):
    script = host.folder / "train.py"
    script.write_text(TRAIN)
    command = [sys.executable, host.jobs / "launch.py", 2, sys.executable, script, ending]
    job = host.watch(*command, host.jobs, tier=tier)
    pid = job.ready(1)[1]
    host.kill(pid, signal.SIGUSR1)
    return host.report(job), pid


@pytest.mark.parametrize(
    "ending",
    [
        "deep(5000)",
        "sys.tracebacklimit = 0; load()",
        pytest.param("left(5000)", marks=full),
        pytest.param("sys.tracebacklimit = 5; deep(20)", marks=full),
    ],
)
def test_cut_traceback_is_the_cause(host, tier, ending):
    report, pid = ending_of_rank_1(host, tier, ending)
    assert root_cause(report, "python_exception", pid)["exception"]["type"] == "ZeroDivisionError"


@pytest.mark.usefixtures("ebpf")
def test_probes_tell_a_cut_traceback_from_a_caught_one(host):
    report, pid = ending_of_rank_1(host, "libbpf", "sys.tracebacklimit = 1; load()")
    assert root_cause(report, "python_exception", pid)["exception"]["type"] == "ZeroDivisionError"


@full
@pytest.mark.parametrize("rest", ["sys.exit(3)", "sys.exit('fatal: no data')"])
def test_logged_name_of_an_exception_is_not(host, tier, rest):
    ending = f"print('TimeoutError: slow disk', file=sys.stderr); {rest}"
    report, pid = ending_of_rank_1(host, tier, ending)
    assert (report["root_cause"]["pid"], report["root_cause"]["exception"]) == (pid, None)
