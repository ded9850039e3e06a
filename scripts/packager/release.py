"""What the formats are told about one build."""

from dataclasses import dataclass

from packager.common import PREFIX, Architecture

DESCRIPTION = """\
A service for GPU nodes that watches distributed training jobs with eBPF.
It carries its own Python and libbpf."""
# Both are in rankwatch/cli/package_scripts.py.
AFTER_INSTALLING = f"{PREFIX}/python -I -m rankwatch.cli.package_scripts installed"
BEFORE_REMOVING = f"{PREFIX}/python -I -m rankwatch.cli.package_scripts removing"


@dataclass(frozen=True)
class Release:
    version: str
    revision: int
    architecture: Architecture
