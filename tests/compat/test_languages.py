"""A release's store and bundles are explained in Chinese, though their sentences are plain text."""

import json
import re

import pytest

from rankwatch.cli import main

pytestmark = pytest.mark.usefixtures("as_root", "command")


@pytest.fixture
def printed(monkeypatch, capsys):
    monkeypatch.setenv("RANKWATCH_LANG", "zh_CN")

    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


def is_chinese(answer):
    return bool(re.search("[\u4e00-\u9fff]", answer.partition("\n")[0]))


@pytest.mark.parametrize("source", ["store", "daemon"])
def test_stored_jobs(release, request, printed, source, tmp_path, monkeypatch):
    if source == "daemon":
        monkeypatch.setenv("RANKWATCH_SOCKET", f"{request.getfixturevalue('daemon')}/socket")
    else:
        release.unpack_store("gpu01", tmp_path)
    ids = [job["id"] for job in json.loads(printed("jobs", "--limit", 100, "--json"))]
    assert len(ids) > 10
    assert [job for job in ids if not is_chinese(printed("why", "--job", job))] == []
    assert not any(map(is_chinese, printed("why", "--json").split("\n")))


def test_bundles(release, printed):
    for path in (release.folder / "bundles").iterdir():
        assert is_chinese(printed("why", "--bundle", path)), path
