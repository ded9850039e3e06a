"""`install` and `uninstall`."""

import shlex
import sys
from argparse import Namespace
from importlib.metadata import PackageNotFoundError, distribution
from json import loads
from urllib.parse import unquote

from rankwatch.cli.output import complain, show, tell
from rankwatch.model.installation import IS_PACKAGED
from rankwatch.model.masking import mask_text
from rankwatch.model.text import printable
from rankwatch.sources.config import read_settings
from rankwatch.system import package, unit

RELOAD_WARNING = "A reload of systemd can cut running containers off from their GPUs"


def main(arguments: Namespace) -> int:
    return install() if arguments.subcommand == "install" else uninstall()


def install() -> int:
    settings, earlier = read_settings(), unit.installed_text()
    try:
        replaced = unit.install(settings)
    except unit.UnsafeInstallation as refusal:
        if IS_PACKAGED:
            raise
        complain(str(refusal))
        tell(
            "\nInstall it into an environment of root's own:\n\n"
            "    sudo /usr/bin/python3 -m venv /opt/rankwatch\n"
            f"    sudo /opt/rankwatch/bin/pip install {_origin()}\n"
            "    sudo /opt/rankwatch/bin/rankwatch install"
        )
        return refusal.exit_status

    # A package may have written the unit earlier, and left the reload for later.
    if replaced and (unit.installed_text() != earlier or (IS_PACKAGED and package.needs_reload())):
        steps = (
            "It has changed. To use it:\n\n"
            "    systemctl daemon-reload\n"
            "    systemctl restart rankwatch\n\n"
            f"{RELOAD_WARNING}:\n"
            "if any are running, leave it out. The next boot reads the unit too."
        )
    elif replaced:
        steps = "To run this release (jobs notice nothing):\n\n    systemctl restart rankwatch"
    else:
        steps = how_to_start()
    show(f"Wrote {unit.OWN_UNIT}. {steps}", sys.stdout)
    return 0


def how_to_start() -> str:
    if unit.containers_are_running():
        return (
            f"Containers are running here.\n{RELOAD_WARNING},\nso start it without one:\n\n"
            "    systemctl enable --now --no-reload rankwatch"
        )
    return (
        "Start it, now and at every boot:\n\n"
        "    systemctl enable --now rankwatch\n\n"
        f"{RELOAD_WARNING}:\nadd --no-reload if any are running by then."
    )


def uninstall() -> int:
    if unit.uninstall():
        done = f"Stopped and removed {unit.OWN_UNIT}.\nRanks are back in their own cgroups."
    else:
        done = "The service was not installed."
    show(f"{done} Records in /var/lib/rankwatch are kept.", sys.stdout)
    if IS_PACKAGED:
        show("The program stays, until apt or dnf removes the package rankwatch.", sys.stdout)
    return 0


def _origin() -> str:
    """Where pip got this copy. The project is not on an index, so its bare name would not do."""
    try:
        origin = loads(distribution("rankwatch").read_text("direct_url.json") or "{}")
    except (PackageNotFoundError, ValueError):
        origin = {}
    url = origin.get("url", "")
    location = f"git+{url}" if "vcs_info" in origin else unquote(url.removeprefix("file://"))
    return printable(shlex.quote(mask_text(location))) if location else "WHEEL_OR_GIT_URL"
