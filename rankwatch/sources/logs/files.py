"""Finds the logs that were asked for, in folders too."""

import os
import re
from typing import NamedTuple

from rankwatch.model.errors import BadRequest
from rankwatch.model.messages import msg
from rankwatch.sources.logs.dump_files import is_dump

MOST_ENTRIES = 100_000
# A folder also has scripts, data and checkpoints, whose text would pass for a failure's.
_LOG_NAME = re.compile(
    r"(?:^(?:[^.]*(?:log|out|err|dmesg|rank|node|worker)[^.]*)"
    r"|\.(?:log|out|err|error|output|stdout|stderr|txt|[oe]\d+))(?:[.-][\d.-]+)?(?:\.gz)?$",
    re.IGNORECASE,
)


class LogFiles(NamedTuple):
    named: list[str]
    found: list[str]  # in folders
    passed_over: list[str]


def list_logs(paths: list[str]) -> LogFiles:
    """Raises BadRequest for a folder with no log, or with too many files."""
    files = LogFiles([], [], [])
    seen: set[str] = set()
    for path in paths:
        if path != "-" and os.path.isdir(path):
            found, others = _in_folder(path)
            files.passed_over.extend(others)
            chosen, into = found, files.found
        else:
            chosen, into = [path], files.named
        for each in chosen:
            if (real := os.path.realpath(each)) not in seen:
                seen.add(real)
                into.append(each)
    return files


def _in_folder(folder: str) -> tuple[list[str], list[str]]:
    logs: list[str] = []
    others: list[str] = []

    def note(error: OSError) -> None:
        if error.filename == folder:
            raise BadRequest(
                msg(
                    "cannot read the folder {folder}: {reason}",
                    folder=folder,
                    reason=error.strerror,
                )
            )
        others.append(error.filename)

    entries = 0
    for parent, folders, names in os.walk(folder, onerror=note):
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        entries += len(names) + len(folders)
        if entries > MOST_ENTRIES:
            raise BadRequest(
                msg(
                    "{folder} has over {count} files; name the job's own logs",
                    folder=folder,
                    count=f"{MOST_ENTRIES:,}",
                )
            )
        for name in sorted(names):
            path = os.path.join(parent, name)
            is_log = _LOG_NAME.search(name) and os.path.isfile(path)
            (logs if is_log or is_dump(path) else others).append(path)
    if not logs and not others:
        raise BadRequest(msg("the folder {folder} is empty", folder=folder))
    if not logs:
        raise BadRequest(
            msg(
                "the folder {folder} has no file named like a log (*.log, *.out, *.err, *.txt); "
                "name the files themselves",
                folder=folder,
            )
        )
    return logs, others
