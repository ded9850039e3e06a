"""SQLite: reports, with the evidence that they were made from."""

from rankwatch.store.database import Store, StoredJob, WholeJob, state_folder
from rankwatch.store.file import Replaced

__all__ = ["Replaced", "Store", "StoredJob", "WholeJob", "state_folder"]
