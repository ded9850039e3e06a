"""The evidence tiers, best first. See docs/tiers.md."""

TIERS = ("libbpf", "bcc", "netlink", "procfs")
WITH_PROBES = ("libbpf", "bcc")
