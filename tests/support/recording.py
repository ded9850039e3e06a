"""Makes bundles of the jobs that a test has left in its stores. See docs/development.md."""

import contextlib
import gzip
import json
import os
import re
import sys
import tarfile
import tempfile
from pathlib import Path

from rankwatch.model.errors import Unreachable
from rankwatch.model.evidence import JobEvidence
from rankwatch.query.bundles import diagnose_bundle, make_bundle
from rankwatch.store import Store
from support.cache import CACHE
from support.guest_image import CHECKOUT

STORE = "rankwatch.db"
LOCAL_PATHS = {
    re.escape(sys.prefix): "/opt/venv",
    re.escape(sys.base_prefix): "/usr/local",
    re.escape(str(CHECKOUT)): "/src/rankwatch",
    re.escape(str(CACHE)): "/opt/pythons",
    r"/tmp/rankwatch-\w{8}": "/tmp/job",
    r"/tmp/pytest-of-\w+": "/tmp/tests",
}
OWN_CGROUPS = re.findall(r":(/.+)$", Path("/proc/self/cgroup").read_text(), re.M)
_seen = set()


def record_guest(guest, test, folder):
    """Its stores outlive a test, so each job goes to the first test after which it is seen."""
    stores = f"find /var/lib/rankwatch /home /root /tmp /var/tmp -name {STORE}"
    archive = guest.start("sh", "-c", f"tar c $({stores})")
    with tempfile.TemporaryDirectory() as copy:
        with tarfile.open(fileobj=archive.process.stdout, mode="r|") as files:
            files.extractall(copy, filter="data")
        archive.wait()
        record(Path(copy), test, folder, is_guest=True)


def record(stores, test, folder, is_guest=False):
    """Writes a bundle for each different verdict in the stores below a folder."""
    by_verdict = {}
    for job in _new_jobs(stores):
        bundle = make_bundle(job if is_guest else _without_this_machine(job), None)
        report = diagnose_bundle(bundle)
        told = report.root_cause or report.job.stall
        if told or report.final or report.job.waiting or report.job.slow:
            state = "slow" if report.job.slow else report.job.state
            by_verdict[told.cause if told else state, report.tier] = bundle
    name = re.sub(r"\W+", "-", re.sub(r"^.*/test_|(?<=::)test_|\.py|@\w+$", "", test)).strip("-")
    for (cause, tier), bundle in by_verdict.items():
        text = json.dumps(bundle.to_dict(), separators=(",", ":"))
        for path, neutral in LOCAL_PATHS.items():
            text = re.sub(path, neutral, text)
        for cgroup in () if is_guest else OWN_CGROUPS:
            text = text.replace(f'"{cgroup}"', '"/tests"')
        file = Path(folder, f"{cause}.{tier or 'unwatched'}.{name[:120]}.json.gz")
        if not file.exists():  # an older recording also shows that older evidence is still read
            file.write_bytes(gzip.compress(text.encode(), mtime=0))


def _new_jobs(stores):
    for file in sorted(stores.rglob(STORE)):
        # Some tests damage their store on purpose.
        with (
            contextlib.suppress(Unreachable),
            contextlib.closing(Store(os.fspath(file.parent), create=False)) as store,
        ):
            for stored in store.newest(None, 20):
                if (job := stored.report.job.id) not in _seen:
                    _seen.add(job)
                    yield JobEvidence.from_dict(store.evidence(job))


def _without_this_machine(job):
    """Drops its name, and the processes that the test did not start."""

    def up_to_the_test(ancestors):
        names = [process.comm for process in ancestors]
        kept = ancestors[: names.index("pytest") + 1] if "pytest" in names else ancestors
        return [process for process in kept if process.key.pid != 1 or process.key in job.members]

    for member in job.members.values():
        for sender in filter(None, (signal.sender for signal in member.signals)):
            is_the_test = sender.process.comm == "pytest"
            sender.command = ["pytest"] if is_the_test else sender.command
            sender.ancestors = [] if is_the_test else up_to_the_test(sender.ancestors)
    return job.replace(
        node=job.node.replace(host="node1"),
        ancestors=up_to_the_test(job.ancestors),
        censuses=[holders.replace(neighbours=[]) for holders in job.censuses],
    )
