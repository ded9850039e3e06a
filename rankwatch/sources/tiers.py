"""Chooses the best evidence tier that works here."""

from rankwatch.sources.base import Interest, Source, TierUnavailable


def open_source(interest: Interest, forced: str | None) -> tuple[Source, str | None]:
    """The source, and why no better one works. A forced tier that fails raises TierUnavailable."""
    reason = "--tier procfs was given"
    if forced != "procfs":
        from rankwatch.sources.bpf.source import BpfSource

        try:
            return BpfSource(interest), None
        except TierUnavailable as error:
            if forced:
                raise
            reason = str(error)

    from rankwatch.sources.procfs import ProcfsSource

    return ProcfsSource(interest), reason
