"""Events in the order in which they are streamed."""

from rankwatch.model.errors import BadRequest
from rankwatch.model.listings import EventRow
from rankwatch.model.messages import msg
from rankwatch.model.record import Record

_LARGEST = (1 << 63) - 1  # that SQLite takes
_HEX_DIGITS = frozenset("0123456789abcdef")


class Position(tuple[int, int]):
    """Each start of a watcher is a later epoch, and within one the moments only rise.

    Both are nanoseconds of the wall clock, unless that has gone back.
    """

    def __new__(cls, epoch: int, moment: int) -> "Position":
        return super().__new__(cls, (epoch, moment))

    @classmethod
    def of_cursor(cls, cursor: str) -> "Position":
        parts = cursor.split("-")
        if len(parts) == 2 and all(each and _HEX_DIGITS.issuperset(each) for each in parts):
            position = cls(int(parts[0], 16), int(parts[1], 16))
            if max(position) <= _LARGEST:
                return position
        raise BadRequest(
            msg("{text} is not a cursor; use the cursor field of an event", text=f"{cursor!r:.60}")
        )

    @property
    def epoch(self) -> int:
        return self[0]

    @property
    def moment(self) -> int:
        return self[1]

    @property
    def cursor(self) -> str:
        return f"{self.epoch:x}-{self.moment:x}"


class FeedEntry(Record):
    position: Position
    uid: int
    event: EventRow
    pids: bytes  # of the job's processes at that moment, packed with their namespaces
    saved: bool = False
