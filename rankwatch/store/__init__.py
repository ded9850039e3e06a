"""SQLite: reports, with the evidence that they were made from."""

from rankwatch.store.database import Store, StoredJob, WholeJob, death_in, note_on, state_folder
from rankwatch.store.file import Locked, NoRoom, Replaced
from rankwatch.store.unsaved import Note

__all__ = [
    "Locked",
    "NoRoom",
    "Note",
    "Replaced",
    "Store",
    "StoredJob",
    "WholeJob",
    "death_in",
    "note_on",
    "state_folder",
]
