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
from rankwatch.model.messages import join, msg
from rankwatch.model.text import printable
from rankwatch.sources.config import read_settings
from rankwatch.system import package, unit

RELOAD_WARNING = msg("Reloading systemd can cut running containers off from their GPUs.")
_RESTART = "systemctl restart rankwatch"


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
        advice = with_commands(
            msg("Install rankwatch into an environment that root owns:"),
            "sudo /usr/bin/python3 -m venv /opt/rankwatch",
            f"sudo /opt/rankwatch/bin/pip install {_origin()}",
            "sudo /opt/rankwatch/bin/rankwatch install",
        )
        tell(lines("", advice))
        return refusal.exit_status

    # A package may have written the unit earlier, and left the reload for later.
    if replaced and (unit.installed_text() != earlier or (IS_PACKAGED and package.needs_reload())):
        reload = with_commands(
            msg("It has changed. To use it:"), "systemctl daemon-reload", _RESTART
        )
        advice = msg("If any are running, skip the reload. The next boot reads the unit too.")
        steps = lines(reload, "", RELOAD_WARNING, advice)
    elif replaced:
        steps = with_commands(msg("To run this release (jobs notice nothing):"), _RESTART)
    else:
        steps = how_to_start()
    show(join([msg("Wrote {path}.", path=unit.OWN_UNIT), steps]), sys.stdout)
    return 0


def how_to_start() -> str:
    if unit.containers_are_running():
        command = "systemctl enable --now --no-reload rankwatch"
        start = with_commands(msg("So start the service without a reload:"), command)
        return lines(msg("Containers are running here."), RELOAD_WARNING, start)
    start = with_commands(
        msg("Start it, now and at every boot:"), "systemctl enable --now rankwatch"
    )
    return lines(start, "", RELOAD_WARNING, msg("Add --no-reload if any are running by then."))


def lines(*parts: str) -> str:
    return join(parts, "\n")


def with_commands(text: str, *commands: str) -> str:
    return lines(text, "", *(f"    {command}" for command in commands))


def uninstall() -> int:
    if unit.uninstall():
        removed = msg("Stopped and removed {path}.", path=unit.OWN_UNIT)
        done = lines(removed, msg("Ranks are back in their own cgroups."))
    else:
        done = msg("The service was not installed.")
    show(join([done, msg("Records in /var/lib/rankwatch are kept.")]), sys.stdout)
    if IS_PACKAGED:
        show(msg("The program stays, until apt or dnf removes the package rankwatch."), sys.stdout)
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
