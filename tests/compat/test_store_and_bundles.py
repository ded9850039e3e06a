"""A release's store and bundles give the answers that they gave then."""

import os
import time

import pytest

from compat.recordings import SENTENCES, differences
from rankwatch.model.bundle import Bundle

# A bundle says when and by what it was made, and with which verdict.
_OF_ITS_MAKING = frozenset({"made", "made_by", "holds", "verdict"})


def changes_in(answers, command, varying):
    return [
        f"{answer['arguments']}: {difference}"
        for answer in answers
        for difference in differences(
            {"status": answer["status"], "output": answer["output"]},
            command(*answer["arguments"]),
            varying,
        )
    ]


@pytest.mark.usefixtures("as_root")
def test_store_answers_word_for_word(release, command, tmp_path):
    release.unpack_store("gpu01", tmp_path)
    answers = release.load("stores/answers.json.gz")
    assert changes_in(answers, command, _OF_ITS_MAKING) == []

    jobs, events = (
        command(name, "--limit", 100, "--json")["output"] for name in ("jobs", "events")
    )
    assert {job["state"] for job in jobs} >= {"failed", "completed", "running"}
    assert {event["kind"] for event in events} >= {"death", "stall"}


@pytest.mark.usefixtures("as_root")
def test_unfinished_jobs_are_closed_from_their_evidence(release, command, tmp_path, monkeypatch):
    release.unpack_store("gpu01", tmp_path)
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(["Linux", "gpu01", "", "", "x86_64"]))
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 1000 * 86400 * 10**9)
    answers = release.load("stores/abandoned.json.gz")
    assert changes_in(answers, command, SENTENCES) == []
    assert [answer["output"]["final"] for answer in answers] == [True, True]


def test_bundles_keep_their_evidence_and_their_verdicts(release, command):
    changes = {}
    for path in (release.folder / "bundles").iterdir():
        recorded = release.load(f"bundles/{path.name}")
        report = command("why", "--bundle", path, "--json")["output"]
        changes[path.name] = [
            *differences(recorded, Bundle.from_dict(recorded).to_dict()),
            *differences(release.load(f"reports/{path.name}"), report, SENTENCES),
        ]
    assert changes
    assert {name: found for name, found in changes.items() if found} == {}
