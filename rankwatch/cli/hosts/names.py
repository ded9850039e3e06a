"""Which nodes to ask: a node set, a hostfile, or the Slurm allocation."""

import os
import re

from rankwatch.model.errors import BadRequest
from rankwatch.model.messages import msg
from rankwatch.model.text import printable
from rankwatch.sources.encoding import decode_text

_SLURM_VARIABLES = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")
_MOST_NODES = 1 << 16
_LARGEST_FILE = 16 << 20
# ssh takes none of these for an option, and a ProxyCommand's shell none for syntax.
_NAME = re.compile(r"(\w[\w.-]*@)?(\w[\w.-]*|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f.:]*)", re.A)
# As MPICH writes a node's slots, and perhaps its binding.
_SLOTS = re.compile(r"(?<=[\w\]]):\d+(:\w+=\S*)?$")
_SETTING = re.compile(r"[\w-]+=\S*|\d+")


def nodes_to_ask(nodeset: str | None, hostfile: str | None) -> list[str]:
    if hostfile is not None:
        return parse_hostfile(_read(hostfile), hostfile)
    if nodeset:
        if nodeset.isascii() and nodeset.isdigit():
            raise BadRequest(
                msg("--hosts {value} names no node; put a pid before --hosts", value=nodeset)
            )
        return _expand(nodeset, "--hosts")
    for variable in _SLURM_VARIABLES:
        if allocation := os.environ.get(variable):
            return _expand(allocation, variable)
    raise BadRequest(
        msg(
            "this is not a Slurm allocation ({variable} is not set); name the nodes, as in "
            "--hosts 'gpu[01-64]'",
            variable=_SLURM_VARIABLES[0],
        )
    )


def parse_hostfile(content: bytes, path: str) -> list[str]:
    names: dict[str, None] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", decode_text(content)), 1):
        words = re.sub(r"\s*=\s*", "=", line.partition("#")[0].strip("\ufeff\x1a")).split()
        if not words:
            continue
        where = msg("{path} line {number}", path=path, number=number)
        if not all(map(_SETTING.fullmatch, words[1:])):
            raise BadRequest(
                msg(
                    "{place}: cannot read {text}; write one node on a line, as in gpu01 or gpu01 "
                    "slots=8, and # before a comment",
                    place=where,
                    text=repr(line.strip()[:60]),
                )
            )
        is_address = words[0].count(":") > 1 and _NAME.fullmatch(words[0])
        names.update(
            dict.fromkeys(_expand(words[0] if is_address else _SLOTS.sub("", words[0]), where))
        )
        _check_count(len(names), where)
    if not names:
        raise BadRequest(msg("{path} lists no nodes", path=path))
    return list(names)


def _read(path: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise BadRequest(
            msg("cannot read the hostfile {path}: {reason}", path=path, reason=error.strerror)
        ) from None
    if len(content) > _LARGEST_FILE:
        raise BadRequest(msg("{path} is too large to be a hostfile", path=path))
    return content


def _expand(pattern: str, where: str) -> list[str]:
    if _NAME.fullmatch(pattern):
        return [pattern]
    from ClusterShell.NodeSet import NodeSet, NodeSetException
    from ClusterShell.NodeUtils import GroupResolverError, GroupSourceError
    from ClusterShell.RangeSet import RangeSetException

    # ClusterShell would spell a range out before it could be counted.
    for brackets in re.findall(r"\[([^\]]*)", pattern):
        for low, high in re.findall(r"(\d+)\s*-\s*(\d+)", brackets):
            _check_count(int(high[:18]) - int(low[:18]), where)
    try:
        nodes = NodeSet(pattern)
        _check_count(len(nodes), where)
        names = [str(node) for node in nodes]
    # ValueError: a number with more digits than Python converts.
    except (
        NodeSetException,
        RangeSetException,
        GroupResolverError,
        GroupSourceError,
        ValueError,
    ) as error:
        reason = printable(str(error)[:80])
        raise BadRequest(
            msg(
                "{place}: cannot read {text} ({reason}); write as in 'gpu[01-64]'",
                place=where,
                text=repr(pattern[:60]),
                reason=reason,
            )
        ) from None
    if bad := next((name for name in names if not _NAME.fullmatch(name)), None):
        raise BadRequest(
            msg(
                "{place}: {text} is not a host's name; put commas between names, and a port or "
                "other ssh options in ~/.ssh/config",
                place=where,
                text=repr(bad[:60]),
            )
        )
    if not names:
        raise BadRequest(msg("{place}: {text} names no node", place=where, text=repr(pattern[:60])))
    return names


def _check_count(count: int, where: str) -> None:
    if count > _MOST_NODES:
        raise BadRequest(
            msg("{place}: that is over {number} nodes", place=where, number=f"{_MOST_NODES:,}")
        )
