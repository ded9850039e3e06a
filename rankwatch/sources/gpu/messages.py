"""Turns what the driver logs, and what the NVML helper prints, into events."""

import json
import re
import time
from typing import Any

from rankwatch.model.events import GpuErred, GpusSampled, GpusUnreadable
from rankwatch.model.gpu_evidence import GpuIncident, GpuSample, incident_from
from rankwatch.model.messages import msg
from rankwatch.sources.gpu.driver import NO_DRIVER
from rankwatch.sources.gpu.lines import SXID, XID

_XID, _SXID = (
    re.compile(pattern.replace(" ", " +")) for pattern in (XID, rf"nvidia-nvswitch\d+: {SXID}")
)


def parse_xid(message: str) -> GpuErred | None:
    """Returns the error of a GPU or an NVSwitch that a line of the kernel log tells of."""
    match = _XID.match(message) or _SXID.match(message)
    return GpuErred(incident_from(match.groupdict(), time.monotonic_ns())) if match else None


def parse_helper_line(line: bytes) -> GpusSampled | GpuErred | GpusUnreadable | None:
    """Returns the helper's event, or None for whatever the driver's library prints itself."""
    try:
        message = json.loads(line)
        if "failed" in message:
            return _unreadable(message)
        if "xid" in message:
            return GpuErred(GpuIncident.from_dict(message))
        return GpusSampled(GpuSample.from_dict(message))
    except (ValueError, TypeError):
        return None


def _unreadable(message: dict[str, Any]) -> GpusUnreadable:
    if message.get("no_driver"):
        return GpusUnreadable(NO_DRIVER, no_driver=True)
    error = message["failed"]
    return GpusUnreadable(
        msg("NVML failed: {error}", error=error) if error else msg("NVML lists no GPU"),
        no_driver=False,
    )
