"""A job that does not change while it is diagnosed, so that a look at its members is not a scan."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from rankwatch.model.evidence import JobEvidence, Member, Role, Seat
from rankwatch.model.process import ProcessKey
from rankwatch.model.remains import Progress


class IndexedJob(JobEvidence):
    @classmethod
    def of(cls, job: JobEvidence) -> "IndexedJob":
        return job if isinstance(job, IndexedJob) else cls(**vars(job))

    def with_role(self, *roles: Role) -> Iterator[Member]:
        if roles not in self._by_roles:
            self._by_roles[roles] = list(super().with_role(*roles))
        return iter(self._by_roles[roles])

    def seated(self, seat: Seat | None) -> Iterator[Member]:
        return iter(self._families.get(seat.first, ()) if seat else ())

    @cached_property
    def attempt(self) -> int:
        return super().attempt

    @cached_property
    def latest_progress(self) -> dict[int, Progress]:
        """By attempt."""
        told = [(each.seat, each.progress) for each in self.with_role("rank")]
        known = [(seat.attempt, progress) for seat, progress in told if seat and progress]
        return dict(sorted(known, key=lambda pair: pair[1].time))

    @cached_property
    def _by_roles(self) -> dict[tuple[Role, ...], list[Member]]:
        return {}

    @cached_property
    def _families(self) -> dict[ProcessKey, list[Member]]:
        families = defaultdict(list)
        for member in self.members.values():
            if member.seat:
                families[member.seat.first].append(member)
        return families
