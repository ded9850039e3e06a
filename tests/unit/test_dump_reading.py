"""Flight Recorder dumps are read as data, within limits, and only if they are the rank's own."""

import contextlib
import os
import pickle
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.model.heartbeats import QueuedCall
from rankwatch.model.process import SECOND
from rankwatch.model.record import Malformed
from rankwatch.sources import proc
from rankwatch.sources.flight_recorder.contents import read_dump
from rankwatch.sources.flight_recorder.locations import locate, read_dumps
from rankwatch.sources.flight_recorder.pickled_data import (
    MAX_BYTES,
    MAX_STEPS,
    MAX_VALUES,
    read_data,
)
from support.dumps import DUMPS, NAME, pickled, recorded, write

SKIP = (DUMPS / "skip" / f"{NAME}0").read_bytes()


def read(raw, rank=0):
    with open(os.memfd_create("dump"), "wb", buffering=0) as file:
        file.write(raw)
        return read_dump(file.fileno(), rank)


def test_real_dumps_read_as_pickle_reads_them():
    def with_lists(value):
        if isinstance(value, dict):
            return {key: with_lists(each) for key, each in value.items()}
        return list(map(with_lists, value)) if isinstance(value, list | tuple) else value

    files = list(DUMPS.glob("*/*"))
    assert len(files) == 14
    for raw in (file.read_bytes() for file in files):
        assert read_data(raw) == with_lists(pickle.loads(raw))


def test_only_the_oldest_unfinished_call_is_kept():
    dump = read(SKIP)
    (oldest,) = dump.unfinished
    assert (oldest.call, oldest.timeout) == (QueuedCall(11, "all_reduce", 1024), 6 * SECOND)
    assert (oldest.frame.function, oldest.frame.line) == ("skip", 119)
    assert (dump.entered, dump.members) == ({oldest.group: 12}, {oldest.group: [0, 1, 2]})


def test_a_batch_has_the_state_of_its_last_entry():
    waiting, absent = (read(pickled(recorded("batch", rank)), rank) for rank in (0, 1))
    assert [(each.call.number, each.is_transfer) for each in waiting.unfinished] == [(3, True)]
    assert (absent.unfinished, list(absent.entered.values())) == ([], [13])


def test_code_in_a_pickle_is_not_run(tmp_path):
    class Attack:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        with pytest.raises(Malformed, match=r"more than plain data|PyTorch's pickle format"):
            read(pickle.dumps({"entries": Attack()}, protocol))
    assert os.listdir(tmp_path) == []


def test_every_truncation_is_refused():
    for length in range(2, len(SKIP)):
        with pytest.raises(Malformed, match="truncated"):
            read_data(SKIP[:length])


CRAFTED = {
    "oversized": (b"N" * MAX_BYTES, "larger than 16 MiB"),
    "many steps": (b"N" * MAX_STEPS, "too many values"),
    "many containers": (b"}" * (MAX_VALUES + 1), "too many values"),
    "a far place in the memo": (b"Nr\xff\xff\xff\x7f", "damaged"),
    "a long text that is not there": (b"X\xff\xff\xff\xff", "truncated"),
    "a huge number": (b"\x8a\xff" + b"\x01" * 255, "more than plain data"),
    "a deep key": (b"}(N" + b"\x85" * 200_000 + b"Nu", "not a short string"),
    "a deep value": (b"N" + b"\x85" * 200_000, "lacks a valid"),
    "a list in itself": (b"]q\x00(h\x00e", "lacks a valid"),
}


@pytest.mark.parametrize("case", CRAFTED)
def test_crafted_pickle_is_refused(case):
    body, words = CRAFTED[case]
    with pytest.raises(Malformed, match=words):
        read(b"\x80\x02" + body + b".")


@given(st.lists(st.tuples(st.integers(2, len(SKIP) - 1), st.integers(0, 255)), max_size=3))
def test_damaged_dump_raises_nothing_else(changes):
    raw = bytearray(SKIP)
    for offset, byte in changes:
        raw[offset] = byte
    with contextlib.suppress(Malformed):
        read(raw)


@pytest.mark.parametrize("value", [None, -1, "x", [], [[]], [{}], {}, {"0": {}}])
def test_field_of_another_type_raises_nothing_else(value):
    data = recorded("skip", 0)
    altered = [data | {key: value} for key in data]
    for key in data["entries"][-2]:
        altered.append(data | {"entries": [each | {key: value} for each in data["entries"]]})
    for each in altered:
        with contextlib.suppress(Malformed):
            read(pickled(each))


def test_dump_that_cannot_be_compared_is_refused():
    data = recorded("skip", 0)
    of_gloo = [each | {"profiling_name": "gloo:all_reduce"} for each in data["entries"]]
    for raw, rank, words in (
        ((DUMPS / "torch-2.2/trace_0").read_bytes(), 0, "old PyTorch"),
        (SKIP, 3, "does not list its rank"),
        (pickled(data | {"entries": data["entries"][-2:]}), 0, "overwritten"),
        (pickled(data | {"entries": of_gloo}), 0, "not from the NCCL backend"),
    ):
        with pytest.raises(Malformed, match=words):
            read(raw, rank)


@pytest.fixture
def found(tmp_path):
    """Returns the dump of a rank 0 that had these variables, and that has ended."""

    def find(started=0, **variables):
        with subprocess.Popen(
            ["/bin/cat"], env=variables, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as rank:
            os.write(rank.stdin.fileno(), b"\n")
            rank.stdout.readline()
            key = proc.stat(rank.pid).key
            location = locate(key, 0, started)
        return read_dumps({key: location}, []).get(key)

    return find


def test_dump_is_found_by_the_ranks_variables(tmp_path, found):
    (cache := tmp_path / "disk/.cache/torch").mkdir(parents=True)
    (tmp_path / "home").symlink_to("disk")
    write(cache, 0, recorded("skip", 0))
    for variables in (
        {"HOME": f"{tmp_path}/home"},
        {"XDG_CACHE_HOME": f"{tmp_path}/disk/.cache"},
        {"TORCH_FR_DUMP_TEMP_FILE": f"disk/.cache/torch/{NAME}"},
        {"TORCH_NCCL_DEBUG_INFO_TEMP_FILE": f"{cache}/{NAME}"},
    ):
        assert found(**variables).unfinished[0].call.number == 11
    assert found(HOME=f"{tmp_path}/home", TORCH_FR_DUMP_TEMP_FILE="elsewhere") is None


def test_dump_of_an_earlier_run_is_not_used(tmp_path, found):
    path = write(tmp_path, 0, recorded("skip", 0))
    last_call = read(SKIP).last_queued
    assert found(last_call, TORCH_FR_DUMP_TEMP_FILE=NAME)
    os.utime(path, ns=(time.time_ns(), last_call + 100 * SECOND))
    assert found(last_call + 1, TORCH_FR_DUMP_TEMP_FILE=NAME) is None


def test_only_a_regular_file_is_read(tmp_path, found):
    (tmp_path / "link_0").symlink_to(write(tmp_path, 0, recorded("skip", 0)))
    os.mkfifo(tmp_path / "pipe_0")
    (tmp_path / "folder_0").mkdir()
    for prefix in ("link_", "pipe_", "folder_"):
        assert found(TORCH_FR_DUMP_TEMP_FILE=prefix) is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_dump_is_read_with_the_ranks_rights_and_only_if_it_is_that_users(host):
    host.folder.chmod(0o755)
    path = write(host.folder, 0, recorded("skip", 0))
    key = proc.stat(os.getpid()).key
    location = locate(key, 0, 0)._replace(prefixes=[f"{host.folder}/{NAME}"])
    location = location._replace(rights=location.rights._replace(uid=4242, gid=4242, groups=()))
    for owner, mode, is_read in ((4242, 0o600, True), (4242, 0o000, False), (0, 0o644, False)):
        os.chown(path, owner, 0)
        path.chmod(mode)
        assert bool(read_dumps({key: location}, [])) == is_read
