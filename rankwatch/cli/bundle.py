"""`rankwatch bundle` and `why --bundle`. A bundle can come from anybody, so it is all checked."""

import contextlib
import gzip
import io
import json
import math
import os
import signal
import sys
import zlib
from argparse import Namespace
from collections.abc import Iterator
from typing import BinaryIO

from rankwatch import __version__
from rankwatch.cli.lookup import own_store
from rankwatch.cli.output import at_most, show, tell
from rankwatch.cli.saving import save
from rankwatch.client import NoDaemon
from rankwatch.client.node import NodeClient
from rankwatch.model.bundle import FORMAT, VERSION, Bundle
from rankwatch.model.errors import BadRequest, NotFound, Unreachable
from rankwatch.model.messages import msg
from rankwatch.model.record import Malformed, Record
from rankwatch.model.report import Report
from rankwatch.model.requests import Why
from rankwatch.model.text import printable, size
from rankwatch.query.bundles import diagnose_bundle, from_store, verdict_of
from rankwatch.render.answer import render_answer
from rankwatch.render.language import translate
from rankwatch.render.layout import wrap
from rankwatch.store import Store, state_folder

MAX_SIZE = 64 << 20  # unpacked
# Parsed, a list or a map takes far more memory than its two brackets.
MAX_CONTAINERS = 2_000_000
_GZIP = b"\x1f\x8b"
_MAX_INTEGER = 1 << 64

_ASKING_DEADLINE = 60.0
# Seconds of CPU time. The largest job takes a few, but evidence can be made up.
DIAGNOSIS_DEADLINE = 60.0


def encode(bundle: Bundle) -> str:
    text = _laid_out(bundle.to_dict(messages=True), "\n")
    if _is_too_large(text.encode()):
        raise BadRequest(
            msg("the evidence of job {job} is too large for a bundle", job=bundle.evidence.id)
        )
    return text


def write(text: str, path: str) -> int:
    """Returns the size."""
    data = f"{text}\n".encode()
    data = gzip.compress(data, 6) if path.endswith(".gz") else data
    save(data, path)
    return len(data)


def read(path: str) -> Bundle:
    try:
        with _opened(path) as file:
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise BadRequest(
            msg("cannot read {path}: {reason}", path=path, reason=error.strerror or error)
        ) from None
    try:
        return _decode(_unpacked(data))
    except BadRequest as problem:
        file_name = msg("the input") if path == "-" else path
        raise BadRequest(msg("{file} {problem}", file=file_name, problem=problem)) from None


def _opened(path: str) -> BinaryIO:
    if path == "-" and (not sys.stdin or sys.stdin.isatty()):
        raise OSError(msg("nothing is piped in"))
    return open(0 if path == "-" else path, "rb", closefd=path != "-")


def _laid_out(value: object, line_start: str) -> str:
    """A line for each field, but only one for a list of numbers: most of a bundle is samples."""
    inner = f"{line_start} "
    if isinstance(value, dict) and value:
        fields = (f"{json.dumps(name)}: {_laid_out(item, inner)}" for name, item in value.items())
        return f"{{{inner}{f',{inner}'.join(fields)}{line_start}}}"
    if isinstance(value, list) and any(isinstance(item, list | dict | str) for item in value):
        return f"[{inner}{f',{inner}'.join(_laid_out(item, inner) for item in value)}{line_start}]"
    return json.dumps(value, separators=(",", ":"))


def _unpacked(data: bytes) -> bytes:
    if not data.startswith(_GZIP) or len(data) > MAX_SIZE:
        return data
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_SIZE + 1)
    except EOFError:
        raise BadRequest(msg("is damaged: it is truncated")) from None
    except (gzip.BadGzipFile, zlib.error):
        raise BadRequest(msg("is damaged: it cannot be unpacked")) from None


def _is_too_large(data: bytes) -> bool:
    return len(data) > MAX_SIZE or data.count(b"[") + data.count(b"{") > MAX_CONTAINERS


def _decode(data: bytes) -> Bundle:
    if _is_too_large(data):
        raise BadRequest(
            msg(
                "is too large for a bundle, which has at most {mebibytes} MiB unpacked and "
                "{number} entries",
                mebibytes=MAX_SIZE >> 20,
                number=f"{MAX_CONTAINERS:,}",
            )
        )
    foreign = BadRequest(msg("is not a rankwatch bundle; `rankwatch bundle` makes one"))
    try:
        plain = json.loads(data)
    except (ValueError, RecursionError) as error:
        if FORMAT.encode() not in data[:100]:
            raise foreign from None
        raise BadRequest(
            msg("is damaged or truncated: {reason}", reason=f"{error!s:.200}")
        ) from None
    if not isinstance(plain, dict) or plain.get("format") != FORMAT:
        raise foreign
    version = plain.get("version")
    if type(version) is not int or version < 1:
        raise BadRequest(msg("is damaged: it has no version"))
    if version > VERSION:
        raise BadRequest(
            msg(
                "is in version {version} of the format, and rankwatch {release} reads only up to "
                "{newest}; upgrade rankwatch",
                version=f"{version!s:.20}",
                release=__version__,
                newest=VERSION,
            )
        )
    try:
        bundle = Bundle.from_dict(plain)
        _check(bundle)
    except Malformed as error:
        raise BadRequest(msg("is damaged: {reason}", reason=error)) from None
    except (TypeError, ValueError, OverflowError):
        raise BadRequest(msg("is damaged: an entry of its evidence has the wrong shape")) from None
    return bundle


def _check(value: object) -> None:
    """What a record takes on trust from the store: its tuples, and the range of its numbers."""
    if isinstance(value, int | float):
        if abs(value) >= _MAX_INTEGER or not math.isfinite(value):
            raise Malformed(msg("a number is out of range"))
    elif isinstance(value, Record | dict):
        fields = vars(value) if isinstance(value, Record) else value
        _check([*fields, *fields.values()])
    elif isinstance(value, list):
        for item in value:
            _check(item)
    elif isinstance(value, tuple):
        for item, (name, kind) in zip(value, type(value).__annotations__.items(), strict=True):
            if not isinstance(item, kind):
                raise Malformed(f"{name}: unexpected {type(item).__name__}")
            _check(item)


def write_bundle(arguments: Namespace) -> None:
    if (slip := arguments.output or "").isdigit():
        raise BadRequest(
            msg("-o takes a file, as in: rankwatch bundle {pid} -o bundle.json.gz", pid=slip)
        )
    bundle = ask_bundle(Why(arguments.pid, arguments.job))
    text = encode(bundle)
    if arguments.output == "-":
        show(text, sys.stdout)
        return
    job = bundle.evidence.id
    path = arguments.output or f"rankwatch-{os.path.basename(job)}.json.gz"
    written = write(text, path)
    lines: list[str] = [
        msg(
            "Wrote {path} ({size}), the evidence of job {job}.",
            path=printable(path),
            size=size(written),
            job=printable(job),
        )
    ]
    lines += wrap(bundle.verdict or msg("No failure is on record."))
    lines += [
        "",
        msg("It contains:"),
        *(line for content in bundle.holds for line in wrap(content, "  - ")),
    ]
    lines += [
        "",
        msg("Read it with zless. `rankwatch why --bundle FILE` diagnoses it on any machine."),
    ]
    show("\n".join(map(translate, lines)), sys.stdout)


def explain_bundle(arguments: Namespace) -> Report:
    if arguments.hosts is not None or arguments.hostfile is not None or arguments.timeout:
        raise BadRequest(
            msg("a bundle covers one node; leave out --hosts, --hostfile and --timeout")
        )
    bundle = read(arguments.bundle)
    # Diagnosis relies on what tracking guarantees, and a file need not keep to that.
    try:
        with _deadline():
            report = Report.from_dict(diagnose_bundle(bundle).to_dict(messages=True))
            render_answer(report)
    except Exception as error:
        raise BadRequest(
            msg(
                "{path} is damaged: its evidence cannot be diagnosed ({reason})",
                path=arguments.bundle,
                reason=f"{error!r:.100}",
            )
        ) from None
    if verdict_of(report) != bundle.verdict:
        said = at_most(bundle.verdict or msg("no failure"), 400)
        then = msg(
            "when this bundle was made, rankwatch {version} said: {verdict}",
            version=bundle.made_by[:20],
            verdict=said,
        )
        tell("\n".join(wrap(then, "rankwatch: ", "")))
    return report


def ask_bundle(query: Why) -> Bundle:
    try:
        return NodeClient(timeout=_ASKING_DEADLINE).bundle(query.pid, job=query.job)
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
