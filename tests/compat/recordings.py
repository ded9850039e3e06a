"""Loads a release's recordings, and compares today's results with them."""

import gzip
import json
from pathlib import Path

RELEASES = sorted((Path(__file__).parent / "releases").iterdir())
# Where diagnosis runs again, it may find better words. test_hosts.py pins those that must stay.
SENTENCES = frozenset(
    {"summary", "advice", "basis", "ruled_out", "missing", "retry_reason", "avoid_node_reason"}
)


class Release:
    def __init__(self, folder):
        self.folder = folder

    def load(self, name):
        return json.loads(self._content(name))

    def unpack_store(self, node, folder):
        (folder / "rankwatch.db").touch(0o600)
        (folder / "rankwatch.db").write_bytes(self._content(f"stores/{node}.db.gz"))

    def _content(self, name):
        content = (self.folder / name).read_bytes()
        return gzip.decompress(content) if name.endswith(".gz") else content


def differences(recorded, today, varying=frozenset(), path=""):
    """Lists what was lost or changed. Maps may gain keys; `varying` ones only have to exist."""
    if isinstance(recorded, dict) and isinstance(today, dict):
        found = [f"{path}/{key} is gone" for key in recorded if key not in today]
        for key in sorted(recorded.keys() & today.keys() - varying):
            found += differences(recorded[key], today[key], varying, f"{path}/{key}")
        return found
    if isinstance(recorded, list) and isinstance(today, list) and len(recorded) == len(today):
        return [
            difference
            for index, pair in enumerate(zip(recorded, today, strict=True))
            for difference in differences(*pair, varying, f"{path}/{index}")
        ]
    is_same = recorded == today and type(recorded) is type(today)
    return [] if is_same else [f"{path} was {recorded!r:.200}, and is {today!r:.200}"]
