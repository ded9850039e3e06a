"""Fits the deb and the rpm into a node: an earlier service, and the one that is running."""

import os
import re
import sys

from rankwatch.system import unit

# systemd passes over a file with this ending.
SET_ASIDE = f"{unit.UNIT}.replaced"


def take_over() -> str | None:
    """Sets aside the unit that `rankwatch install` wrote for an environment, which it returns.

    The link that enables the service and the command on users' PATH then lead to the package.
    """
    if os.path.islink(unit.UNIT):  # masked, or linked by hand
        return None
    text = (unit.read_unit(unit.UNIT) or b"").decode(errors="replace")
    found = re.search(r"(?m)^ExecStart=(\S+) -I -m rankwatch daemon$", text)
    # A copy of the package's own unit is the administrator's, as from `systemctl edit --full`.
    if not found or found[1] == sys.executable:
        return None
    programs = os.path.dirname(found[1])
    _redirect(unit.ENABLING_LINK, unit.UNIT, unit.PACKAGED_UNIT)
    _redirect(unit.COMMAND, f"{programs}/rankwatch", unit.own_command())
    os.replace(unit.UNIT, SET_ASIDE)
    if os.path.isfile(shipper := unit.UNIT.replace(unit.NAME, unit.SHIPPER)):
        _redirect(unit.ENABLING_LINK.replace(unit.NAME, unit.SHIPPER), shipper, unit.OWN_SHIPPER)
        os.replace(shipper, f"{shipper}.replaced")
    return os.path.dirname(programs)


def service_property(name: str) -> str:
    return unit.systemctl("show", "--value", f"--property={name}", unit.NAME)


def needs_reload() -> bool:
    return service_property("NeedDaemonReload") == "yes"


def reload_if_harmless() -> bool:
    """Has systemd read a changed unit, unless containers run. Returns whether it has the unit."""
    if not needs_reload():
        return True
    if unit.containers_are_running():
        return False
    unit.systemctl("daemon-reload")
    return True


def _redirect(link: str, old: str, new: str) -> None:
    if os.path.islink(link) and os.readlink(link) == old:
        os.unlink(link)
        os.symlink(new, link)
