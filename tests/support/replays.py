"""Diagnoses the recorded bundles again, and compares what comes out with what is expected."""

import argparse
import difflib
import gzip
import json
import os
import re
import sys
import time
from datetime import datetime
from pathlib import Path
from unittest import mock

from rankwatch.model.bundle import Bundle
from rankwatch.query.bundles import diagnose_bundle
from rankwatch.render.answer import render_answer

BUNDLES = Path(__file__).resolve().parents[1] / "replay/bundles"
EXPECTED = BUNDLES.with_name("expected")
SUFFIX = ".json.gz"
DECISIONS = re.compile(r"[-+]((root_cause|job.stall).(cause|confidence|pid)|retry|avoid_node) ")


def names():
    return sorted(file.name.removesuffix(SUFFIX) for file in BUNDLES.glob(f"*{SUFFIX}"))


def bundle(name):
    data = gzip.decompress((BUNDLES / f"{name}{SUFFIX}").read_bytes())
    return Bundle.from_dict(json.loads(data))


def replay(name):
    return diagnose_bundle(bundle(name))


def expected(name):
    file = EXPECTED / f"{name}.txt"
    return file.read_text() if file.exists() else ""


def as_text(report):
    """The answer, then a line for each value of the JSON report that is not null or empty."""
    plain = report.to_dict()
    plain["findings"] = [
        "the root cause" if finding == plain["root_cause"] else finding
        for finding in plain["findings"]
    ]
    return "\n".join([answer(report), "", *_lines("", plain), ""])


def answer(report, language="en"):
    """As `why` prints it in UTC, on another day than the job's."""
    with (
        mock.patch.dict(os.environ, TZ="UTC", RANKWATCH_LANG=language),
        mock.patch("rankwatch.render.times.datetime", _Never),
    ):
        time.tzset()
        text = render_answer(report)
    time.tzset()
    return text


class _Never(datetime):
    @classmethod
    def now(cls, tz=None):
        return cls.min


def _lines(path, value):
    if isinstance(value, dict) and not _is_row(path, value):
        for key, inner in value.items():
            yield from _lines(f"{path}.{key}".lstrip("."), inner)
    elif isinstance(value, list) and any(isinstance(inner, dict | str) for inner in value):
        for index, inner in enumerate(value):
            yield from _lines(f"{path}[{index}]", inner)
    elif value not in (None, []):
        if isinstance(value, dict):
            value = {key: inner for key, inner in value.items() if inner is not None}
        yield f"{path} = {json.dumps(value)}"


def _is_row(path, value):
    """Such as a frame or a sample, which take one line."""
    return path.endswith("]") and not any(isinstance(x, dict | list) for x in value.values())


def difference(name, now):
    lines = expected(name).splitlines(), now.splitlines()
    return list(difflib.unified_diff(*lines, f"expected/{name}.txt", "now", n=0, lineterm=""))


def main():
    parser = argparse.ArgumentParser(prog="scripts/replay", description=__doc__)
    parser.add_argument("--update", action="store_true", help="make what comes out now expected")
    parser.add_argument("--new", action="store_true", help="only give new bundles their reports")
    parser.add_argument("word", nargs="?", default="", help="only bundles with this in their name")
    arguments = parser.parse_args()
    chosen = [name for name in names() if arguments.word in name]
    if not chosen:
        parser.error(f"no bundle has {arguments.word!r} in its name")
    if arguments.new:
        chosen, arguments.update = [name for name in chosen if not expected(name)], True
    changed, decided_otherwise = [], []
    for name in chosen:
        now = as_text(replay(name))
        if lines := difference(name, now):
            shown = [line for line in lines if not line.startswith("@@")]
            print(*(shown if expected(name) else [name, answer(replay(name))]), "", sep="\n")
            changed.append(name)
            if expected(name) and any(map(DECISIONS.match, lines)):
                decided_otherwise.append(name)
            if arguments.update:
                (EXPECTED / f"{name}.txt").write_text(now)
    outcome = "were written" if arguments.update else "changed"
    print(f"{len(changed)} of {len(chosen)} reports {outcome}.")
    if decided_otherwise:
        print(
            "With another root cause, confidence or retry advice:", *decided_otherwise, sep="\n  "
        )
    return int(bool(changed) and not arguments.update)


if __name__ == "__main__":
    sys.exit(main())
