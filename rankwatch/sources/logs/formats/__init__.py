"""The lines that are recognised. Of two rows that match the same text, the earlier counts."""

from rankwatch.sources.logs.formats.launchers import LAUNCHERS
from rankwatch.sources.logs.formats.platforms import KERNEL, PLATFORMS
from rankwatch.sources.logs.formats.rows import Format

__all__ = ["FORMATS", "KERNEL", "Format"]

FORMATS = [*LAUNCHERS, *PLATFORMS]
