"""Chooses the best evidence tier that works here."""

from rankwatch.model.tiers import TIERS, WITH_PROBES
from rankwatch.sources.base import Source, TierUnavailable, WatchFilter


def open_source(interest: WatchFilter, forced: str | None) -> tuple[Source, str | None]:
    """The source, and why the eBPF tiers above it fail. A forced tier can raise TierUnavailable."""
    if forced:
        reason = None if forced == TIERS[0] else f"--tier {forced} was given"
        return open_tier(forced, interest), reason
    reasons: dict[str, str] = {}
    for tier in TIERS[:-1]:
        try:
            return open_tier(tier, interest), "; ".join(reasons.values()) or None
        except TierUnavailable as error:
            # Where privileges are lacking, one reason goes for all.
            if tier in WITH_PROBES:
                reasons.setdefault(str(error), f"{tier}: {error}" if reasons else str(error))
    return open_tier(TIERS[-1], interest), "; ".join(reasons.values())


def open_tier(tier: str, interest: WatchFilter) -> Source:
    """Each is imported only when it is tried."""
    if tier in ("libbpf", "bcc"):
        from rankwatch.sources.bpf.source import open_probes

        return open_probes(tier, interest)
    if tier == "netlink":
        from rankwatch.sources.netlink import NetlinkSource

        return NetlinkSource(interest)

    from rankwatch.sources.procfs import ProcfsSource

    return ProcfsSource(interest)
