"""What the deb and the rpm run once they are installed, and before they are removed.

Neither fails: that would leave the package manager stuck, and mend nothing.
"""

import sys

from rankwatch.cli.installing import RELOAD_WARNING, how_to_start
from rankwatch.cli.output import complain, describe_error, show
from rankwatch.model.errors import BadRequest, RankwatchError
from rankwatch.model.settings import Settings
from rankwatch.sources.config import read_settings
from rankwatch.system import package, unit

_LATER = (
    f"{RELOAD_WARNING}, and some are running.\n"
    "Wait for the next boot, or once they have ended:\n\n"
    "    systemctl daemon-reload && systemctl try-restart rankwatch"
)


def installed() -> None:
    earlier = unit.installed_text()
    try:
        settings, mistake = read_settings(), None
    except BadRequest as error:
        settings, mistake = Settings(), error
    if not (mistake and earlier):
        unit.write(settings)
    if environment := package.take_over():
        _say(f"rankwatch takes over from {environment}, whose unit is now {package.SET_ASIDE}.")
    if mistake:
        # A restart would end a service that still runs with good settings.
        raise BadRequest(f"{mistake}. Correct that, and then run: rankwatch install")
    if not unit.systemd_is_running():
        return

    is_current = package.reload_if_harmless()
    if package.service_property("ActiveState") not in ("active", "activating"):
        if package.service_property("UnitFileState") == "disabled":
            _say(f"rankwatch is installed. {how_to_start()}")
    elif is_current or sys.executable in package.service_property("ExecStart"):
        unit.systemctl("try-restart", unit.NAME)
        _say("Restarted rankwatch. Running jobs are adopted, and notice nothing.")
    if is_current:
        return
    if sys.executable not in package.service_property("ExecStart"):
        _say(
            f"The service stays on the earlier release, so keep its environment for now.\n{_LATER}"
        )
    elif unit.installed_text() != earlier:
        _say(f"Its unit has changed, and systemd still has the earlier one.\n{_LATER}")


def removing() -> None:
    unit.remove()
    _say("Stopped rankwatch. Records in /var/lib/rankwatch and the settings are kept.")


def _say(text: str) -> None:
    show(text, sys.stdout)


if __name__ == "__main__":
    try:
        {"installed": installed, "removing": removing}[sys.argv[1]]()
    except (RankwatchError, OSError) as error:
        complain(describe_error(error))
