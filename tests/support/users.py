"""Users without accounts, for the tests on the host, and what to look for in a store."""

import contextlib
import os
import shutil
import sqlite3
import zlib

from support.requirements import unavailable

ALICE, BOB = 61001, 61002
# The tests' own interpreter can be in a folder that is closed to them.
PYTHON = "/usr/bin/python3"


def as_user(uid, *capabilities):
    """What to put before a command. With "setuid" and "setgid" it stands in for a sudoer."""
    kept = ",".join(["-all", *(f"+{each}" for each in capabilities)])
    ids = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    return ["setpriv", *ids, f"--inh-caps={kept}", f"--ambient-caps={kept}"]


def as_caller(uid, *capabilities):
    """For rankwatch's own commands, whose code has to be readable."""
    return as_user(uid, "dac_read_search", *capabilities)


def let_users_in(host):
    """Returns a folder that all can write to."""
    if os.geteuid() or not os.path.exists(PYTHON):
        unavailable(f"other users need root and {PYTHON}")
    host.folder.chmod(0o755)
    host.jobs = shutil.copytree(host.jobs, host.folder / "jobs")
    shared = host.folder / "shared"
    shared.mkdir()
    shared.chmod(0o1777)
    return shared


def stored_bytes(path):
    """The file, and every value in it unpacked."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = [row for (name,) in tables for row in database.execute(f"SELECT * FROM {name}")]
    found = [path.read_bytes()]
    for value in (each for row in rows for each in row if isinstance(each, bytes)):
        with contextlib.suppress(zlib.error):
            found.append(zlib.decompress(value))
    return b"\n".join(found)
