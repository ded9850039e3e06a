"""Chooses the best evidence tier that works here."""

from rankwatch.model.messages import join, msg
from rankwatch.model.tiers import TIERS, WITH_PROBES
from rankwatch.sources.base import Source, TierUnavailable, WatchFilter


def open_source(watch_filter: WatchFilter, forced: str | None) -> tuple[Source, str | None]:
    """The source, and why the eBPF tiers above it fail. A forced tier can raise TierUnavailable."""
    if forced:
        reason: str | None = (
            None if forced == TIERS[0] else msg("--tier {tier} was given", tier=forced)
        )
        return open_tier(forced, watch_filter), reason
    reasons: dict[str, str] = {}
    for tier in TIERS[:-1]:
        try:
            return open_tier(tier, watch_filter), join(reasons.values(), msg("; ")) or None
        except TierUnavailable as error:
            # Where privileges are lacking, one reason goes for all.
            if tier in WITH_PROBES:
                reason = msg("{tier}: {reason}", tier=tier, reason=error) if reasons else str(error)
                reasons.setdefault(str(error), reason)
    return open_tier(TIERS[-1], watch_filter), join(reasons.values(), msg("; "))


def open_tier(tier: str, watch_filter: WatchFilter) -> Source:
    """Each is imported only when it is tried."""
    if tier in ("libbpf", "bcc"):
        from rankwatch.sources.bpf.source import open_probes

        return open_probes(tier, watch_filter)
    if tier == "netlink":
        from rankwatch.sources.netlink import NetlinkSource

        return NetlinkSource(watch_filter)

    from rankwatch.sources.procfs import ProcfsSource

    return ProcfsSource(watch_filter)
