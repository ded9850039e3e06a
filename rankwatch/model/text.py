"""Wording shared by findings and their rendering."""

import os
import re
import signal
import time
from datetime import datetime

from rankwatch.model.clusters import Pod
from rankwatch.model.messages import edit_values, listed, msg, plural
from rankwatch.model.messages import sentence as sentence

_UNITS = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)]
_HEADLINE = 158
_CONTAINER_ID = r"[0-9a-f]{64}"
_BOILERPLATE = (
    r"\[(?:enforce fail at )?[^\s\]]+\.(?:cc|cpp|cu|h):\d+\]\W*"
    r"| in: \S+\.(?:cc|cpp|h|hpp):\d+| This is typically caused by .*"
    r"|\[(?:PG [^\]]*)?Rank \d+\] [\w ]*watchdog thread terminated with exception: "
    r"|\[PG [^\]]*Rank \d+\] "
    r"|(?<!\S)/\S*/(?:site|dist)-packages/"
    r"|Failed to import \S+ because of the following error \(look up[^)]*\):(?= \S)"
)


def decode(raw: bytes) -> str:
    """Invalid UTF-8 stays visible, as \\xNN."""
    return raw.decode(errors="backslashreplace")


def printable(text: str) -> str:
    """Spells out control, direction and invalid characters, so that a terminal only shows them."""
    if text.isprintable():
        return text
    return edit_values(text, _spelled_out)


def _spelled_out(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def size(count: float) -> str:
    for unit, scale in _UNITS:
        if count >= scale:
            value = count / scale
            return f"{value:.1f} {unit}" if scale >= 1 << 30 else f"{value:.0f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    if seconds < 0.0995:
        return msg("{number} ms", number=f"{max(seconds * 1000, 1):.0f}")
    if seconds < 120:
        return msg("{number} s", number=f"{seconds:.{int(seconds < 9.95)}f}")
    if seconds < 2 * 3600:
        return msg("{number} min", number=f"{seconds / 60:.0f}")
    if seconds < 2 * 86400:
        return msg("{number} h", number=f"{seconds / 3600:.1f}")
    return msg("{number} days", number=f"{seconds / 86400:.1f}")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIGRTMIN{number - signal.SIGRTMIN:+}"


def name_pid(pid: int | str | None) -> str:
    return msg("pid {pid}", pid=pid)


def rank_list(ranks: list[int]) -> str:
    """'rank 3', or 'ranks 0-2, 5'."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    numbers = listed(str(low) if low == high else f"{low}-{high}" for low, high in spans)
    return plural(len(set(ranks)), "rank {numbers}", "ranks {numbers}", numbers=numbers)


def program_name(command: list[str]) -> str | None:
    """The script or module of a Python command line, else the executable's name."""
    if not command:
        return None
    executable = os.path.basename(command[0])
    script = script_of(command) if executable.startswith(("python", "pypy")) else None
    return os.path.basename(script) if script else executable


def script_of(command: list[str]) -> str | None:
    """The script or module on an interpreter's command line."""
    arguments = iter(command[1:])
    for argument in arguments:
        if argument == "-c":
            break
        if argument in ("-W", "-X"):
            next(arguments, None)
        elif not argument.startswith("-"):
            return argument
    return None


def is_multiprocessing(command: list[str]) -> bool:
    """Whether multiprocessing has made up this command for a child."""
    return any(argument.startswith("from multiprocessing.") for argument in command)


def is_notebook_kernel(command: list[str]) -> bool:
    return program_name(command) in ("ipykernel_launcher", "ipykernel", "ipykernel_launcher.py")


def unit_of(cgroup: str | None) -> str | None:
    """The innermost systemd unit on a cgroup path."""
    parts = reversed((cgroup or "").split("/"))
    return next((part for part in parts if part.endswith((".service", ".scope"))), None)


def container_of(cgroup: str) -> str | None:
    """'container 3f2a...' or 'pod ...', if the cgroup itself is one."""
    name = cgroup.rpartition("/")[2]
    if match := re.search(_CONTAINER_ID, name):
        return msg("container {id}", id=match[0][:12])
    match = re.search(r"pod([0-9a-f]{8})[-_][0-9a-f]{4}", name)
    return msg("pod {name}", name=match[1]) if match else None


def name_cgroup(cgroup: str, pod: Pod | None = None) -> str:
    """As its owner knows it: a container, a pod, a Slurm job or a unit. `pod` is the job's."""
    name = cgroup.rpartition("/")[2]
    if pod and pod.name and pod.uid in cgroup.replace("_", "-") and container_of(cgroup):
        title = printable(pod.title)
        if not re.search(_CONTAINER_ID, name):
            return msg("pod {name}", name=title)
        if not pod.container:
            return msg("a container of pod {pod}", pod=title)
        return msg("container {name} of pod {pod}", name=printable(pod.container), pod=title)
    if not name:  # the true root has no limits, so this is that of a cgroup namespace
        return msg("its container")
    if slurm := re.search(r"slurm[^/]*/(?:uid_\d+/)?job_(\d+)", cgroup):
        return msg("Slurm job {id}", id=slurm[1])
    is_unit = name.endswith((".service", ".scope", ".slice"))
    return container_of(cgroup) or printable(name if is_unit else f"cgroup {cgroup}")


def is_library(file: str) -> bool:
    """Whether a Python file is installed, and so not the user's own."""
    return bool(re.search(r"/(site|dist)-packages/|/lib(64)?/python3[.\d]*t?/|^<frozen ", file))


def short_place(file: str, line: int | None) -> str:
    folder, _, name = file.rpartition("/")
    if name in ("__init__.py", "__main__.py"):
        name = f"{os.path.basename(folder)}/{name}"
    return f"{name}:{line}" if line else name


def headline(kind: str, message: str, room: int = _HEADLINE) -> str:
    """An exception, by default in about two lines."""
    name = kind.rpartition(".")[2]
    point = gist(message.removeprefix(f"{name} "), room - len(name))
    return printable(f"{name}: {point}" if point else name)


def telling_lines(message: str) -> str:
    """The lines of a message that say what went wrong, as one."""
    # NCCL's own reason comes last, after two lines that are the same for most errors.
    if reason := re.search(r"(?:(nccl\w+: )[^\n]*?)?\sLast error:\s*(\S[^\n]*)", message):
        return f"{reason[1] or ''}{reason[2]}"
    lines = [line.strip() for line in message.split("\n") if line.strip()] or [""]
    # A line that ends in a colon only announces the next.
    told = next((at for at, line in enumerate(lines) if not line.endswith(":")), 0)
    return " ".join(lines[: told + 1])


def gist(message: str, room: int) -> str:
    """The point of a message: without build paths and boilerplate, and both ends of a long one."""
    told = telling_lines(message)
    text = " ".join(re.sub(_BOILERPLATE, "", told).split()) or told
    if len(text) > room:  # such as a path or a C++ symbol
        text = re.sub(r"(?<!\S)(\S{16})\S{20,}(\S{28})", r"\1...\2", text)
    if len(text) <= room:
        return text
    head, tail = text[: room * 3 // 5], text[5 - room * 2 // 5 :]
    return f"{head.rpartition(' ')[0] or head} ... {tail.partition(' ')[2] or tail}"


def timestamp(wall_nanoseconds: int) -> str:
    """RFC 3339 in UTC, so that timestamps sort as text."""
    seconds, rest = divmod(wall_nanoseconds, 1_000_000_000)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{rest // 1000:06}+00:00"


def seconds_of(moment: str) -> float:
    """Since 1970."""
    return datetime.fromisoformat(moment).timestamp()


def seconds_between(earlier: str, later: str) -> float:
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()


def shifted(moment: str, nanoseconds: int) -> str:
    return timestamp(round(datetime.fromisoformat(moment).timestamp() * 1e6) * 1000 + nanoseconds)
