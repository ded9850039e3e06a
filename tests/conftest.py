import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest

from rankwatch.sources.base import TierUnavailable, WatchFilter
from rankwatch.sources.bpf.source import BpfSource
from rankwatch.sources.netlink import netlink_obstacle
from support.fleet import Fleet
from support.machine import CHECKOUT, JITTER, Host
from support.recording import record, record_guest
from support.requirements import unavailable

pytest_plugins = ["support.suites"]

# A shell's background job and nohup ignore these, and the test jobs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

os.environ["RANKWATCH_LANG"] = "en"

if JITTER:
    importlib.import_module("support.jitter.sitecustomize")

# Seeded, so that a failure repeats. FUZZ=5000 searches at random, with so many examples a test.
hypothesis.settings.register_profile(
    "rankwatch",
    derandomize="FUZZ" not in os.environ,
    max_examples=int(os.environ.get("FUZZ", 100)),
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("rankwatch")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """With SAVE_BUNDLES, keeps the jobs of a test that has passed in that folder."""
    result = yield
    if folder := os.environ.get("SAVE_BUNDLES"):
        if guest := item.funcargs.get("guest"):
            record_guest(guest, item.nodeid, folder)
        elif host := item.funcargs.get("host"):
            record(host.folder, item.nodeid, folder)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Adds to a failure what its commands printed, since it may not happen again."""
    report = yield
    if report.failed and (host := getattr(item, "funcargs", {}).get("host")):
        report.sections.append(("State of the host", host.describe()))
    return report


@pytest.fixture
def host():
    # Not tmp_path, whose names are too long for a socket.
    folder = Path(tempfile.mkdtemp(prefix="rankwatch-"))
    machine = Host(folder)
    yield machine
    machine.clean_up()
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def ebpf():
    try:
        BpfSource(WatchFilter(frozenset(), frozenset(), whole_node=False)).close()
    except TierUnavailable as error:
        unavailable(f"eBPF: {error}")


@pytest.fixture(scope="session")
def netlink():
    if obstacle := netlink_obstacle():
        pytest.skip(f"the guest has the netlink tier; here {obstacle}")


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built through a source distribution, so that one is known to be complete too."""
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT]
    subprocess.run(build, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def postgres():
    from support.postgres import running_postgres  # late, since tests/gpu runs without psycopg

    with running_postgres(fsync="off") as server:
        yield server


@pytest.fixture
def fleet(host, postgres):
    return Fleet(host, postgres)
