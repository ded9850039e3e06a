"""What the deb and the rpm run once they are installed, and before they are removed.

Neither fails: that would leave the package manager stuck, and mend nothing.
"""

import sys

from rankwatch.cli.installing import RELOAD_WARNING, how_to_start, lines, with_commands
from rankwatch.cli.output import complain, describe_error, show
from rankwatch.model.errors import BadRequest, RankwatchError
from rankwatch.model.messages import join, msg
from rankwatch.model.settings import Settings
from rankwatch.sources.config import read_settings
from rankwatch.system import package, unit

_LATER = lines(
    RELOAD_WARNING,
    with_commands(
        msg("Some are running. Wait for the next boot, or run this once they have ended:"),
        "systemctl daemon-reload && systemctl try-restart rankwatch",
    ),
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
        _say(
            msg(
                "rankwatch takes over from {environment}, whose unit is now {path}.",
                environment=environment,
                path=package.SET_ASIDE,
            )
        )
    if mistake:
        # A restart would end a service that still runs with good settings.
        raise BadRequest(
            msg("{problem}. Correct that, and then run: rankwatch install", problem=mistake)
        )
    if unit.systemd_is_running():
        _update_service(unit_has_changed=earlier not in (None, unit.installed_text()))


def _update_service(unit_has_changed: bool) -> None:
    is_current = package.reload_if_harmless()
    command = package.service_property("ExecStart")  # a masked service has none
    if not is_current and command and sys.executable not in command:
        _say(msg("The service stays on the earlier release, so keep its environment."), _LATER)
        return
    if package.service_property("ActiveState") in ("active", "activating"):
        unit.systemctl("try-restart", unit.NAME, unit.SHIPPER)
        _say(msg("Restarted rankwatch. Running jobs are still watched, and notice nothing."))
    elif package.service_property("UnitFileState") == "disabled":
        _say(join([msg("rankwatch is installed."), how_to_start()]))
    if unit_has_changed and not is_current:
        _say(msg("The unit file has changed, and systemd still uses the earlier one."), _LATER)


def removing() -> None:
    unit.remove()
    _say(msg("Stopped rankwatch. Records in /var/lib/rankwatch and the settings are kept."))


def _say(*text: str) -> None:
    show(lines(*text), sys.stdout)


if __name__ == "__main__":
    try:
        {"installed": installed, "removing": removing}[sys.argv[1]]()
    except (RankwatchError, OSError) as error:
        complain(describe_error(error))
