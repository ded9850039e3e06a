"""`rankwatch bundle`, and `why --bundle`."""

import contextlib
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator

from rankwatch.cli import bundle_files
from rankwatch.cli.output import show, tell
from rankwatch.cli.reading import own_store
from rankwatch.client import Client, NoDaemon
from rankwatch.daemon.bundling import from_store
from rankwatch.daemon.sharing import diagnose_bundle, verdict_of
from rankwatch.model.bundle import Bundle
from rankwatch.model.errors import BadRequest, NotFound, Unreachable
from rankwatch.model.report import Report
from rankwatch.model.requests import Why
from rankwatch.model.text import printable, size
from rankwatch.render.answer import render_answer
from rankwatch.render.layout import wrap
from rankwatch.store import Store, state_folder

_ASKING_DEADLINE = 60.0
# Seconds of CPU time. The largest job takes a few, but evidence can be made up.
DIAGNOSIS_DEADLINE = 60.0


def write_bundle(arguments: Namespace) -> None:
    if (slip := arguments.output or "").isdigit():
        raise BadRequest(f"-o takes a file, as in: rankwatch bundle {slip} -o bundle.json.gz")
    bundle = _ask(Why(arguments.pid, arguments.job))
    text = bundle_files.encode(bundle)
    if arguments.output == "-":
        show(text, sys.stdout)
        return
    job = bundle.evidence.id
    path = arguments.output or f"rankwatch-{os.path.basename(job)}.json.gz"
    written = bundle_files.write(text, path)
    lines = [f"Wrote {printable(path)} ({size(written)}), the evidence of job {printable(job)}."]
    lines += wrap(bundle.verdict or "No failure is on record.")
    lines += ["", "It holds:", *(line for each in bundle.holds for line in wrap(each, "  - "))]
    lines += ["", "zless shows it, and `rankwatch why --bundle FILE` diagnoses it anywhere."]
    show("\n".join(lines), sys.stdout)


def explain_bundle(arguments: Namespace) -> Report:
    if arguments.hosts is not None or arguments.hostfile is not None or arguments.timeout:
        raise BadRequest("a bundle is of one node; leave out --hosts, --hostfile and --timeout")
    bundle = bundle_files.read(arguments.bundle)
    # Diagnosis relies on what tracking guarantees, and a file need not keep to that.
    try:
        with _deadline():
            report = Report.from_dict(diagnose_bundle(bundle).to_dict())
            render_answer(report)
    except Exception as error:
        raise BadRequest(
            f"{arguments.bundle} is damaged: its evidence cannot be diagnosed ({error!r:.100})"
        ) from None
    if verdict_of(report) != bundle.verdict:
        then = f"rankwatch {bundle.made_by:.20} said: {bundle.verdict or 'no failure':.400}"
        tell("\n".join(wrap(f"rankwatch: when this bundle was made, {then}")))
    return report


def _ask(query: Why) -> Bundle:
    try:
        return Client(timeout=_ASKING_DEADLINE).bundle(query.pid, job=query.job)
    except NoDaemon as absent:
        return _from_own_store(query, absent)
    except NotFound as unknown:
        # The job may have run before the daemon was there.
        try:
            return _from_own_store(query, unknown)
        except Unreachable:
            raise unknown from None


def _from_own_store(query: Why, reason: Exception) -> Bundle:
    answer = own_store(reason).why(query)
    with contextlib.closing(Store(state_folder(), create=False)) as store:
        return from_store(store, answer)


@contextlib.contextmanager
def _deadline() -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise TimeoutError(f"it takes over {DIAGNOSIS_DEADLINE:g} s")

    earlier = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, DIAGNOSIS_DEADLINE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
