"""Ways to make a store unusable for a while, for the tests and the benchmark."""

import contextlib
import fcntl
import itertools
import signal
import sqlite3
import subprocess
from pathlib import Path

from rankwatch.store import schema
from rankwatch.store.unsaved import Notes


@contextlib.contextmanager
def locked(folder):
    with contextlib.closing(sqlite3.connect(folder / "rankwatch.db")) as database:
        database.execute("BEGIN EXCLUSIVE")
        yield


@contextlib.contextmanager
def hanging(folder):
    """Opening the journal blocks in the kernel, as on a dead mount, for 45 s at most."""
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with open(folder / "rankwatch.db-journal") as journal:
        fcntl.fcntl(journal, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        yield
    signal.signal(signal.SIGIO, before)


@contextlib.contextmanager
def damaged(folder):
    with open(folder / "rankwatch.db", "r+b") as file:
        file.write(bytes(100))
    yield


@contextlib.contextmanager
def newer(folder):
    with contextlib.closing(sqlite3.connect(folder / "rankwatch.db")) as database:
        database.execute(f"PRAGMA user_version = {schema.VERSION + 1}")
        yield
        database.execute(f"PRAGMA user_version = {schema.VERSION}")


def remove_notes(folder):
    """Some lie outside the folder."""
    notes = Notes(str(folder))
    notes.remove(notes.all())


def holding_a_disk(folder):
    """A command that mounts a small disk in a namespace of its own, prints a line and waits."""
    mount = f"mount -t tmpfs -o size=1m,nr_inodes=64,mode=700 none {folder}; echo; exec sleep 600"
    return ["unshare", "--mount", "sh", "-ec", mount]


def disk_of(holder, folder):
    """The disk as seen from outside, and what to put before a command that is to have it."""
    return Path(f"/proc/{holder}/root{folder}"), ["nsenter", "--mount", "--target", str(holder)]


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@contextlib.contextmanager
def full(disk, inside):
    fill(disk)
    yield
    (disk / "filler").unlink()


@contextlib.contextmanager
def without_inodes(disk, inside):
    """Full, and not even an empty file can be made, as over a quota."""
    fill(disk)
    with contextlib.suppress(OSError):
        for number in itertools.count():
            (disk / f"filler{number}").touch()
    yield
    for each in disk.glob("filler*"):
        each.unlink()


@contextlib.contextmanager
def read_only(disk, inside):
    folder = Path("/", *disk.parts[4:])
    subprocess.run([*inside, "mount", "-o", "remount,bind,ro", folder], check=True)
    yield
    subprocess.run([*inside, "mount", "-o", "remount,bind,rw", folder], check=True)


OF_A_DISK = {"full": full, "no inodes": without_inodes, "read-only": read_only}
