"""Chooses the best evidence tier that works here."""

from rankwatch.model.tiers import TIERS
from rankwatch.sources.base import Interest, Source, TierUnavailable


def open_source(interest: Interest, forced: str | None) -> tuple[Source, str | None]:
    """The source, and why the best does not work. A forced tier can raise TierUnavailable."""
    if forced:
        reason = None if forced == TIERS[0] else f"--tier {forced} was given"
        return open_tier(forced, interest), reason
    reason = None
    for tier in TIERS[:-1]:
        try:
            return open_tier(tier, interest), reason
        except TierUnavailable as error:
            reason = reason or str(error)
    return open_tier(TIERS[-1], interest), reason


def open_tier(tier: str, interest: Interest) -> Source:
    """Each is imported only when it is tried."""
    if tier in ("libbpf", "bcc"):
        from rankwatch.sources.bpf.source import open_probes

        return open_probes(tier, interest)
    if tier == "netlink":
        from rankwatch.sources.netlink import NetlinkSource

        return NetlinkSource(interest)

    from rankwatch.sources.procfs import ProcfsSource

    return ProcfsSource(interest)
