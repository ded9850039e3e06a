"""Turns what the driver logs, and what the NVML helper prints, into events."""

import json
import re
import time

from rankwatch.model.events import GpuErred, GpusSampled, GpusUnreadable
from rankwatch.model.gpu_evidence import GpuIncident, GpuSample
from rankwatch.model.xids import pci_address

_XID = re.compile(
    r"NVRM: Xid \((?:PCI:)?(?P<pci>[0-9a-fA-F:.]{7,16})[^)]{0,40}\): (?P<xid>\d{1,4})\b"
    r"(?:, pid=(?P<pid>\d{1,9})\b)?"
)


def parse_xid(message: str) -> GpuErred | None:
    match = _XID.match(message)
    if not match:
        return None
    pid = int(match["pid"] or 0) or None
    pci, fatal = pci_address(match["pci"]), " Fatal " in message
    return GpuErred(GpuIncident(time.monotonic_ns(), pci, int(match["xid"]), pid, fatal=fatal))


def parse_helper_line(line: bytes) -> GpusSampled | GpuErred | GpusUnreadable | None:
    """Returns the helper's event, or None for whatever the driver's library prints itself."""
    try:
        message = json.loads(line)
        if "failed" in message:
            return GpusUnreadable(message["failed"], bool(message.get("no_driver")))
        if "xid" in message:
            return GpuErred(GpuIncident.from_dict(message))
        return GpusSampled(GpuSample.from_dict(message))
    except (ValueError, TypeError):
        return None
