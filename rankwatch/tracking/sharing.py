"""Keeps one copy of the records that evidence repeats. Nothing changes them afterwards.

In a restart loop they would be half of each job's size.
"""

from rankwatch.model.lookup import PastDeath


class SharedRecords:
    def __init__(self) -> None:
        self._deaths: dict[tuple[object, ...], PastDeath] = {}

    def deaths(self, deaths: list[PastDeath]) -> list[PastDeath]:
        """Return the list, with the previous list's records where they are the same."""
        keys = [(death.cause, death.seconds, death.step) for death in deaths]
        self._deaths = {
            key: self._deaths.get(key, death) for key, death in zip(keys, deaths, strict=True)
        }
        return [self._deaths[key] for key in keys]
