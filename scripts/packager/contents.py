"""Records what a package carries: each component's name, version and licence."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from packager.common import write


def add_component(
    licences: Path, name: str, version: str, licence: str, origin: str, texts: Iterable[Path]
) -> None:
    """Gives it a folder in `licences`, with its row of the list and the texts of its licence."""
    write(licences / name / "ABOUT", f"{name}\t{version}\t{licence}\t{origin}\n")
    for text in texts:
        shutil.copyfile(text, licences / name / text.name)


def list_components(root: Path) -> str:
    """Returns a table, separated by tabs, of the components anywhere below `root`."""
    rows = {each.read_text() for each in root.rglob("licenses/*/ABOUT")}
    return "name\tversion\tlicence\tfrom\n" + "".join(sorted(rows, key=str.lower))
