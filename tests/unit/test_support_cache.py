"""The cache that test workers share."""

import fcntl

import pytest

from support import cache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE", tmp_path / "cache")


def writes(name):
    def build(folder, _):
        folder.mkdir()
        (folder / name).touch()

    return build


def contents(folder):
    return [each.name for each in folder.glob("[!.]*")]


def test_is_built_once_for_each_recipe():
    assert contents(cache.cached("tool", writes("first"), [1])) == ["first"]
    assert contents(cache.cached("tool", writes("second"), [1])) == ["first"]
    assert contents(cache.cached("tool", writes("third"), [2])) == ["third"]


def test_interrupted_build_is_not_taken_for_complete():
    def interrupted(folder, scratch):
        writes("half")(folder, scratch)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        cache.cached("tool", interrupted)
    assert contents(cache.cached("tool", writes("whole"))) == ["whole"]


def test_build_locks_its_own_entry_and_no_other():
    def build(folder, _):
        with open(cache.CACHE / "tool.lock") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        cache.cached("needed", writes("other")).rename(folder)

    assert contents(cache.cached("tool", build)) == ["other"]
