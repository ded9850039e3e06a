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
from rankwatch.model.placement import CGROUP_ROOT
from rankwatch.model.settings import Settings
from rankwatch.system import cgroup_tree
from rankwatch.system.ownership import first_user_writable

UNIT = "/etc/systemd/system/rankwatch.service"
COMMAND = "/usr/local/bin/rankwatch"
_ENABLING_LINK = "/etc/systemd/system/multi-user.target.wants/rankwatch.service"
_TEMPLATE = os.path.join(os.path.dirname(__file__), "rankwatch.service")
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
    with open(_TEMPLATE) as template:
        text = template.read()
    interpreter = sys.executable
    if _UNPLAIN.search(interpreter):
        raise BadRequest(f"systemd would misread {interpreter!r}; install into a plainer path")
    text = re.sub(r"(?m)^ExecStart=\S+", f"ExecStart={interpreter}", text)
    text = text.replace("[Install]", f"{_allowances(settings or Settings())}[Install]")
    existed = os.path.exists(UNIT)
    with _as_one_line():
        with open(f"{UNIT}.new", "w") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # an empty unit, as a power cut could leave, reads as masked
        os.replace(f"{UNIT}.new", UNIT)
        # Users ask with the same command.
        on_every_path = shutil.which("rankwatch", path="/usr/local/bin:/usr/bin")
        if not on_every_path and not os.path.lexists(COMMAND) and os.path.exists(_own_command()):
            os.symlink(_own_command(), COMMAND)
    return existed


def installed_text() -> bytes | None:
    """Returns the text of the installed unit."""
    try:
        with open(UNIT, "rb") as file:
            return file.read()
    except OSError:
        return None


def uninstall() -> bool:
    """Returns whether it was installed."""
    _require_root_and_systemd("uninstall")
    installed = os.path.exists(UNIT)
    with _as_one_line():
        if installed:
            subprocess.run(
                ["systemctl", "stop", "rankwatch.service"], check=True, capture_output=True
            )
            subprocess.run(["systemctl", "reset-failed", "rankwatch.service"], capture_output=True)
        for path in (_ENABLING_LINK, UNIT):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        if os.path.islink(COMMAND) and os.readlink(COMMAND) == _own_command():
            os.unlink(COMMAND)
        for home, job in list(cgroup_tree.placed_jobs()):
            cgroup_tree.release(home, job)
    return installed


def containers_are_running() -> bool:
    return any(_CONTAINER.match(name) for _, names, _ in os.walk(CGROUP_ROOT) for name in names)


def _allowances(settings: Settings) -> str:
    text = ""
    if folder := os.path.dirname(settings.metrics_file):
        if _UNPLAIN.search(folder):
            raise BadRequest(f"systemd would misread {folder!r}; give metrics_file a plainer path")
        text += f"# For metrics_file in the settings.\nReadWritePaths=-{folder}\n\n"
    if settings.metrics_port:
        text += (
            "# For metrics_port in the settings.\nRestrictAddressFamilies=AF_INET\n"
            "IPAddressDeny=any\nIPAddressAllow=localhost\n\n"
        )
    return text


def _own_command() -> str:
    return os.path.join(os.path.dirname(sys.executable), "rankwatch")


def _require_root_and_systemd(action: str) -> None:
    if os.geteuid() != 0:
        raise BadRequest(f"{action} needs root: sudo rankwatch {action}")
    if not os.path.isdir("/run/systemd/system"):
        raise BadRequest("systemd is not running here; start `rankwatch daemon` by other means")


def _require_root_owned_code() -> None:
    folder = os.path.dirname(sys.executable)
    # Python reads pyvenv.cfg from the interpreter's folder and the one above.
    start_up = [sys.executable, f"{folder}/pyvenv.cfg", f"{os.path.dirname(folder)}/pyvenv.cfg"]
    py_spy = os.path.join(sysconfig.get_path("scripts"), "py-spy")
    problem = first_user_writable([*start_up, _own_command(), py_spy], [])
    if not problem:
        asked = subprocess.run([sys.executable, "-I", "-c", _WHAT_IT_LOADS], capture_output=True)
        if asked.returncode:
            problem = f"{sys.executable} finds rankwatch only through a user's folder or PYTHONPATH"
        else:
            problem = first_user_writable(*json.loads(asked.stdout.splitlines()[-1]))
    if problem:
        raise UnsafeInstallation(f"root must not run code that a user can change, and {problem}")


@contextlib.contextmanager
def _as_one_line() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RankwatchError(f"cannot change {error.filename}: {error.strerror}") from None
    except subprocess.CalledProcessError as error:
        raise RankwatchError(f"systemctl failed: {error.stderr.decode().strip()}") from None
