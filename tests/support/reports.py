"""Picks findings out of a report in its JSON form."""

import os
import re
from pathlib import Path

MIB = 1 << 20


def rank(report, number, attempt=None):
    (found,) = [
        each
        for each in report["findings"]
        if (each["role"], each["rank"]) == ("rank", number) and attempt in (None, each["attempt"])
    ]
    return found


def launcher(report):
    (found,) = [each for each in report["findings"] if each["role"] == "launcher"]
    return found


def subject(report):
    (found,) = [each for each in report["findings"] if each["id"] == report["subject"]]
    return found


def root_cause(report, cause, pid):
    root = report["root_cause"]
    summaries = [each["summary"] for each in report["findings"]]
    assert root and (root["cause"], root["pid"]) == (cause, pid), summaries
    assert root["caused_by"] is None
    return root


def assert_follows_root(report, finding):
    assert finding["cause"] in ("peer_lost", "launcher_teardown"), finding["summary"]
    assert finding["caused_by"] == report["root_cause"]["id"]


def functions(finding):
    return [frame["function"] for frame in finding["stack"]]


def one_screen(machine, *question, **options):
    """The text of an answer. With SAVE_ANSWERS it is also kept, under the test's name."""
    text = machine.run("rankwatch", "why", *question, **options).stdout
    print(text)
    assert len(text.splitlines()) <= 24
    assert max(map(len, text.splitlines())) <= 80
    if folder := os.environ.get("SAVE_ANSWERS"):
        test = os.environ["PYTEST_CURRENT_TEST"].partition("::")[2]
        Path(folder, re.sub(r"\W+", "-", test) + "txt").write_text(text)
    return " ".join(text.split())
