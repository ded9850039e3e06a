"""SQLite: reports, with the evidence that they were made from."""

from rankwatch.store.database import Store, StoredJob, state_folder

__all__ = ["Store", "StoredJob", "state_folder"]
