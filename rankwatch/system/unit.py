"""Installs and removes the systemd unit. It never reloads the manager."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator

from rankwatch.model.errors import BadRequest, RankwatchError
from rankwatch.model.installation import IS_PACKAGED
from rankwatch.model.messages import msg
from rankwatch.model.placement import CGROUP_ROOT
from rankwatch.model.settings import Settings
from rankwatch.system import cgroup_tree
from rankwatch.system.ownership import first_user_writable

NAME = "rankwatch.service"
UNIT = f"/etc/systemd/system/{NAME}"
# A package writes it and does not own it: dpkg and rpm reload systemd for a package's file there.
PACKAGED_UNIT = f"/usr/lib/systemd/system/{NAME}"
OWN_UNIT = PACKAGED_UNIT if IS_PACKAGED else UNIT
COMMAND = "/usr/local/bin/rankwatch"
ENABLING_LINK = f"/etc/systemd/system/multi-user.target.wants/{NAME}"
SHIPPER = "rankwatch-fleet.service"
OWN_SHIPPER = os.path.join(os.path.dirname(OWN_UNIT), SHIPPER)
_CONTAINER = re.compile(
    r"(docker|libpod|crio|cri-containerd)-[0-9a-f]{64}|[0-9a-f]{64}$|lxc\.payload"
)
_UNPLAIN = re.compile(r"[^\w/.+@-]")
_WHAT_IT_LOADS = """
import json, os, sys, msgpack, uvloop, rankwatch
mapped = [line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")]
packages = [os.path.dirname(each.__file__) for each in (msgpack, uvloop, rankwatch)]
print(json.dumps([[each for each in mapped if each[0] == "/"], sys.path + packages]))
"""


class UnsafeInstallation(RankwatchError):
    exit_status = 2


def install(settings: Settings | None = None) -> bool:
    """Returns whether a unit was there before."""
    _require_root_and_systemd("install")
    _require_root_owned_code()
    existed = os.path.exists(OWN_UNIT)
    write(settings or Settings())
    return existed


def write(settings: Settings) -> None:
    """Writes the unit for this interpreter, and gives users the command if they have none."""
    if _UNPLAIN.search(sys.executable):
        raise BadRequest(
            msg(
                "systemd would misread {path}; install into a path without spaces or special "
                "characters",
                path=repr(sys.executable),
            )
        )
    text = _from_template(NAME).replace("[Install]", f"{_allowances(settings)}[Install]")
    with _as_one_line():
        _write_if_changed(OWN_UNIT, text)
        _write_if_changed(OWN_SHIPPER, _from_template(SHIPPER))
        on_every_path = shutil.which("rankwatch", path="/usr/local/bin:/usr/bin")
        if not on_every_path and not os.path.lexists(COMMAND) and os.path.exists(own_command()):
            os.symlink(own_command(), COMMAND)


def _from_template(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), name)) as template:
        return re.sub(r"(?m)^ExecStart=\S+", f"ExecStart={sys.executable}", template.read())


def _write_if_changed(path: str, text: str) -> None:
    """A newer time alone would make systemd ask for a reload."""
    if text.encode() != read_unit(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.new", "w") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # an empty unit, as after a power cut, reads as masked
        os.replace(f"{path}.new", path)


def installed_text() -> bytes | None:
    """Returns the text of the installed unit."""
    return read_unit(OWN_UNIT)


def read_unit(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def uninstall() -> bool:
    """Returns whether it was installed."""
    _require_root_and_systemd("uninstall")
    return remove()


def remove() -> bool:
    """Stops the service, removes its unit and moves ranks back. Returns whether it had a unit."""
    installed, is_booted = os.path.exists(OWN_UNIT), systemd_is_running()
    with _as_one_line():
        if os.path.exists(OWN_SHIPPER):
            if is_booted:
                systemctl("stop", SHIPPER)
            if os.path.realpath(link := ENABLING_LINK.replace(NAME, SHIPPER)) == os.path.realpath(
                OWN_SHIPPER
            ):
                os.unlink(link)
            os.unlink(OWN_SHIPPER)
        if installed and is_booted:
            systemctl("stop", NAME)
            with contextlib.suppress(RankwatchError):
                systemctl("reset-failed", NAME)
        # The link may be another installation's, on a node with a package and an environment.
        others = {UNIT, PACKAGED_UNIT} - {OWN_UNIT}
        is_enabled_for_other = any(map(os.path.isfile, {os.path.realpath(ENABLING_LINK)} & others))
        for path in [OWN_UNIT] if is_enabled_for_other else [ENABLING_LINK, OWN_UNIT]:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        if os.path.islink(COMMAND) and os.readlink(COMMAND) == own_command():
            os.unlink(COMMAND)
        # In a chroot, the cgroups would be those of the machine around it.
        for home, job in list(cgroup_tree.placed_jobs()) if is_booted else []:
            cgroup_tree.release(home, job)
    return installed


def systemd_is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def systemctl(*arguments: str) -> str:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RankwatchError(msg("systemctl failed: {reason}", reason=done.stderr.strip()))
    return done.stdout.strip()


def containers_are_running() -> bool:
    return any(_CONTAINER.match(name) for _, names, _ in os.walk(CGROUP_ROOT) for name in names)


def _allowances(settings: Settings) -> str:
    text = ""
    if folder := os.path.dirname(settings.metrics_file):
        if _UNPLAIN.search(folder):
            raise BadRequest(
                msg(
                    "systemd would misread {path}; give metrics_file a path without spaces or "
                    "special characters",
                    path=repr(folder),
                )
            )
        text += f"# For metrics_file in the settings.\nReadWritePaths=-{folder}\n\n"
    if settings.metrics_port:
        text += (
            "# For metrics_port in the settings.\nRestrictAddressFamilies=AF_INET\n"
            "IPAddressDeny=any\nIPAddressAllow=localhost\n\n"
        )
    return text


def own_command() -> str:
    if IS_PACKAGED:
        return "/usr/bin/rankwatch"
    return os.path.join(os.path.dirname(sys.executable), "rankwatch")


def _require_root_and_systemd(action: str) -> None:
    if os.geteuid() != 0:
        raise BadRequest(msg("{command} needs root: sudo rankwatch {command}", command=action))
    if not systemd_is_running():
        raise BadRequest(
            msg("systemd is not running here; start `rankwatch daemon` in another way")
        )


def _require_root_owned_code() -> None:
    folder = os.path.dirname(sys.executable)
    # Python reads pyvenv.cfg from the interpreter's folder and the one above.
    start_up = [sys.executable, f"{folder}/pyvenv.cfg", f"{os.path.dirname(folder)}/pyvenv.cfg"]
    py_spy = os.path.join(sysconfig.get_path("scripts"), "py-spy")
    problem = first_user_writable([*start_up, own_command(), py_spy], [])
    if not problem:
        asked = subprocess.run([sys.executable, "-I", "-c", _WHAT_IT_LOADS], capture_output=True)
        if asked.returncode:
            problem = msg(
                "{python} finds rankwatch only through a user's folder or PYTHONPATH",
                python=sys.executable,
            )
        else:
            problem = first_user_writable(*json.loads(asked.stdout.splitlines()[-1]))
    if problem:
        raise UnsafeInstallation(
            msg("root must not run code that a user can change, and {problem}", problem=problem)
        )


@contextlib.contextmanager
def _as_one_line() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RankwatchError(
            msg("cannot change {path}: {reason}", path=error.filename, reason=error.strerror)
        ) from None
