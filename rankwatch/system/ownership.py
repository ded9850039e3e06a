"""Checks that nobody but root can change the code that the service would run."""

import os
import stat
from collections.abc import Iterable

from rankwatch.model.messages import msg

_MAX_LINKS = 40


def first_user_writable(files: Iterable[str], trees: Iterable[str]) -> str | None:
    """Says which path a user could change, and how. Every folder on the way counts too."""
    checked: set[str] = set()
    for path in files:
        if problem := _on_the_way_to(path, checked):
            return problem
    waiting = list(trees)
    walked: set[str] = set()
    while waiting:
        path = waiting.pop()
        if problem := _on_the_way_to(path, checked):
            return problem
        real = os.path.realpath(path)
        if os.path.isdir(real) and real not in walked:
            walked.add(real)
            # Here a new file is as good as a changed one, so the sticky bit is no help.
            if problem := _writable(real, os.stat(real), sticky_protects=False):
                return problem
            with os.scandir(real) as entries:
                for entry in entries:
                    if entry.is_symlink() or entry.is_dir():
                        waiting.append(entry.path)
                    elif problem := _writable(entry.path, entry.stat(), sticky_protects=False):
                        return problem
    return None


def _on_the_way_to(path: str, checked: set[str]) -> str | None:
    current, parts, links = "/", ["", *os.path.abspath(path).split("/")], 0
    while parts:
        parent, current = current, os.path.normpath(os.path.join(current, parts.pop(0)))
        try:
            status = os.lstat(current)
        except (FileNotFoundError, NotADirectoryError):  # whoever can create it decides
            return _writable(parent, os.stat(parent), sticky_protects=False)
        if stat.S_ISLNK(status.st_mode):
            if (links := links + 1) > _MAX_LINKS:
                return msg("{path} is a loop of links", path=path)
            if status.st_uid and os.stat(parent).st_mode & stat.S_ISVTX:
                return msg("{path} belongs to uid {uid}", path=current, uid=status.st_uid)
            target = os.readlink(current)
            current = "/" if target.startswith("/") else parent
            parts = target.split("/") + parts
        elif current not in checked:
            checked.add(current)
            if problem := _writable(current, status, sticky_protects=stat.S_ISDIR(status.st_mode)):
                return problem
    return None


def _writable(path: str, status: os.stat_result, sticky_protects: bool) -> str | None:
    if status.st_uid:
        return msg("{path} belongs to uid {uid}", path=path, uid=status.st_uid)
    if stat.S_ISCHR(status.st_mode) or (sticky_protects and status.st_mode & stat.S_ISVTX):
        return None
    if status.st_mode & stat.S_IWOTH:
        return msg("everyone can write to {path}", path=path)
    if status.st_mode & stat.S_IWGRP:
        if status.st_gid:
            return msg("group {group} can write to {path}", group=status.st_gid, path=path)
        # With an access list, the group's bits are the most that any entry grants.
        if "system.posix_acl_access" in os.listxattr(path):
            return msg("an access list lets others write to {path}", path=path)
    return None
