"""`bundle` and `why --bundle`, on the evidence of real failures."""

import contextlib
import copy
import gzip
import io
import json
import os
import signal
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.cli import bundle, main
from support.machine import Host
from support.reports import root_cause, subject

NOWHERE = {"RANKWATCH_SOCKET": "/nonexistent/socket", "RANKWATCH_STATE_DIR": "/nonexistent"}
ESCAPES = "\x1b]0;title\x07\x1b[2J\r\u202e\ud800"


@pytest.fixture(scope="module")
def recorded(ebpf):
    """A crash, as `why` and `bundle` give it from the store of a `run`."""
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as folder:
        host = Host(Path(folder))
        try:
            job = host.watch(*host.toy_job("segfault", "--worker", "optional", "--token", "Zq8x"))
            pids = job.ready()
            host.kill(pids[1], signal.SIGUSR1)
            host.kill(job.expect("ready", 2)[1]["worker"])
            job.wait()
            said = host.run("rankwatch", "bundle", pids[0]).stdout
            (file,) = host.folder.glob("rankwatch-*.json.gz")
            yield host, pids, said, file
        finally:
            host.clean_up()


@pytest.fixture(scope="module")
def plain(recorded):
    return json.loads(gzip.decompress(recorded[-1].read_bytes()))


def why(path, *options):
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = main(["why", "--bundle", str(path), *options])
    return status, output.getvalue(), errors.getvalue()


def test_bundle_gives_the_same_answer_anywhere(recorded):
    host, pids, said, file = recorded
    for each in (file.name, "Rank 1", "Check the file before you share it"):
        assert each in " ".join(said.split())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert b"Zq8x" not in gzip.decompress(file.read_bytes())

    report = host.ask("why", "--bundle", file, env=NOWHERE)
    root_cause(report, "segfault", pids[1])
    assert subject(report)["pid"] == pids[0]
    assert report == host.ask("why", pids[0])
    assert why(file) == (0, host.run("rankwatch", "why", pids[0]).stdout, "")


@pytest.mark.usefixtures("ebpf")
def test_daemon_bundles_from_memory_and_from_its_store(host):
    daemon = host.start_daemon()
    assert host.run("rankwatch", "bundle", check=False).returncode == 1
    job = host.start(*host.toy_job("raise_error"))
    victim = job.ready()[1]
    host.run("rankwatch", "bundle", victim, "-o", "running.json")
    assert json.loads(why(host.folder / "running.json", "--json")[1])["job"]["state"] == "running"
    host.kill(victim, signal.SIGUSR1)
    job.wait()
    daemon.process.terminate()
    daemon.wait()

    host.start_daemon()
    piped = "rankwatch bundle -o - | rankwatch why --bundle - --json"
    report = json.loads(host.run("sh", "-c", piped, env={"RANKWATCH_STATE_DIR": "/none"}).stdout)
    root_cause(report, "python_exception", victim)


def test_writing_follows_no_link_and_leaves_nothing_readable(tmp_path):
    (tmp_path / "old").touch(0o666)
    bundle.write("{}", str(tmp_path / "old"))
    assert stat.S_IMODE((tmp_path / "old").stat().st_mode) == 0o600
    (tmp_path / "link").symlink_to("old")
    os.mkfifo(tmp_path / "pipe")
    for name in ("link", "pipe", ".", "missing/file"):
        with pytest.raises(bundle.BadRequest, match="cannot write"):
            bundle.write("[]", str(tmp_path / name))
    assert sorted(os.listdir(tmp_path)) == ["link", "old", "pipe"]
    assert (tmp_path / "old").read_text() == "{}\n"


def changed(**changes):
    return lambda plain, packed: json.dumps(plain | changes).encode()


def with_evidence(**changes):
    return lambda plain, packed: changed(evidence=plain["evidence"] | changes)(plain, packed)


DAMAGES = {
    "empty": (lambda plain, packed: b"", "is not a rankwatch bundle"),
    "binary": (lambda plain, packed: bytes(range(256)), "is not a rankwatch bundle"),
    "a report": (lambda plain, packed: b'{"schema": 1}', "is not a rankwatch bundle"),
    "nested": (lambda plain, packed: b"[" * 100_000, "is not a rankwatch bundle"),
    "cut": (lambda plain, packed: packed[:-5], "it is truncated"),
    "cut when plain": (lambda plain, packed: gzip.decompress(packed)[:2000], "or truncated"),
    "flipped": (lambda plain, packed: packed[:-8] + bytes(8), "cannot be unpacked"),
    "bomb": (lambda plain, packed: gzip.compress(bytes(65 << 20), 1), "too large"),
    "many lists": (lambda plain, packed: b"[" + b"[]," * 2_000_000, "too large"),
    "newer": (changed(version=2), "version 2 of the format"),
    "no version": (changed(version="1"), "no version"),
    "no evidence": (changed(evidence=None), "evidence: expected a map"),
    "number": (with_evidence(started=10**30), "out of range"),
    "tuple": (with_evidence(launcher_candidates=[["1", 2]]), "pid: unexpected str"),
    "pair": (with_evidence(members=[1]), "wrong shape"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_bad_bundle_gets_one_clear_line(recorded, plain, tmp_path, damage):
    spoil, says = DAMAGES[damage]
    (tmp_path / "bad").write_bytes(spoil(plain, recorded[-1].read_bytes()))
    status, output, errors = why(tmp_path / "bad")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert says in errors


def test_what_is_no_file_or_takes_too_long(recorded, monkeypatch):
    for path, says in [("/dev/zero", "too large"), ("/", "directory"), ("/none", "cannot read")]:
        status, _, errors = why(path)
        assert (status, says in errors) == (2, True)
    for conflicting in (["1"], ["--hosts", "node"], ["--log", "file"]):
        assert why(recorded[-1], *conflicting)[0] == 2
    monkeypatch.setattr(bundle, "DIAGNOSIS_DEADLINE", 0.001)
    monkeypatch.setattr(bundle, "render_answer", lambda _: [0 for _ in iter(int, 1) if False])
    assert "it takes over" in why(recorded[-1])[2]


def test_unknown_fields_are_ignored_and_another_verdict_is_mentioned(plain, tmp_path):
    (tmp_path / "later").write_text(json.dumps(plain | {"new": 1, "verdict": f"Elves{ESCAPES}"}))
    status, output, errors = why(tmp_path / "later")
    assert (status, "SIGSEGV" in output, "Elves" in errors) == (0, True, True)
    assert errors.replace("\n", "").isprintable()


def places_in(value):
    """Each container with one of its keys. Of a long list the ends will do."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys if isinstance(value, dict) else sorted({*keys[:3], *keys[-1:]}):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def test_text_stays_text(plain, tmp_path):
    hostile = copy.deepcopy(plain)
    for container, key in places_in(hostile["evidence"]):
        if isinstance(container[key], str) and key not in ("role", "origin", "tier", "access"):
            container[key] += ESCAPES
    (tmp_path / "hostile").write_text(json.dumps(hostile))
    for options in ([], ["--json"]):
        status, output, errors = why(tmp_path / "hostile", *options)
        assert (status, "title" in output) == (0, True)
        assert (output + errors).replace("\n", "").isprintable()


ODD = [None, True, 0, -1, 2**63, -(2**63), 1e308, float("nan"), "", ESCAPES, [], [[]], [0, 0], {}]
REMOVE, LIKE_ANOTHER = object(), object()
INDEX = st.integers(0, 1 << 16)


def assert_answer_or_refusal(path, *options):
    status, output, errors = why(path, *options)
    assert (status, bool(output)) in ((0, True), (2, False))
    assert status == 0 or errors.count("\n") == 1
    assert (output + errors).replace("\n", "").isprintable()


@given(
    st.lists(
        st.tuples(INDEX, INDEX, st.sampled_from([*ODD, REMOVE, *[LIKE_ANOTHER] * 10])),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([[], ["--json"]]),
)
def test_mutated_evidence_never_gives_a_traceback(plain, tmp_path, mutations, options):
    mutated = copy.deepcopy(plain)
    for where, other, value in mutations:
        places = list(places_in(mutated))
        container, key = places[where % len(places)]
        if value is REMOVE:
            del container[key]
            continue
        alike = [each[at] for each, at in places if type(each[at]) is type(container[key])]
        container[key] = copy.deepcopy(
            alike[other % len(alike)] if value is LIKE_ANOTHER else value
        )
    (tmp_path / "mutated").write_text(json.dumps(mutated))
    assert_answer_or_refusal(tmp_path / "mutated", *options)


@settings(max_examples=40)
@given(INDEX, st.integers(0, 16), st.binary(max_size=8), st.booleans())
def test_mutated_bytes_never_give_a_traceback(recorded, tmp_path, where, length, noise, is_packed):
    data = recorded[-1].read_bytes()
    data = bytearray(data if is_packed else gzip.decompress(data))
    data[where % len(data) : where % len(data) + length] = noise
    (tmp_path / "mutated").write_bytes(data)
    assert_answer_or_refusal(tmp_path / "mutated")
