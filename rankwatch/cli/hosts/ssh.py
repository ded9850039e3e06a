"""Holds an exchange with each of many nodes at once, over ssh, through ClusterShell."""

import os
import resource
import shlex
import shutil
import sys
import time
from typing import Any

from ClusterShell.Event import EventHandler
from ClusterShell.NodeSet import NodeSet
from ClusterShell.Task import task_self
from ClusterShell.Worker.Ssh import SshClient, WorkerSsh

from rankwatch.cli.hosts.exchange import Exchange, encode
from rankwatch.cli.lookup import REPLYING
from rankwatch.model.errors import Unreachable
from rankwatch.model.messages import msg
from rankwatch.model.nodes import NodeResult, Question

_AT_ONCE = 128
_DESCRIPTORS_FOR_EACH = 4
# The user's settings for an interactive login would get in the way.
_OPTIONS = ["-T", "-oBatchMode=yes", "-oClearAllForwardings=yes"]
# The ssh of a ProxyJump does not inherit BatchMode, but has this answer its prompts.
_NO_PROMPTS = {"SSH_ASKPASS_REQUIRE": "force", "SSH_ASKPASS": "false"}


def ask(names: list[str], question: Question, timeout: int) -> list[NodeResult]:
    """Each node has `timeout` seconds from when its turn comes."""
    if not shutil.which("ssh") and not all(map(_is_this_node, names)):
        raise Unreachable(msg("asking other nodes needs ssh, which is not on the PATH"))
    encoded = encode(question)
    exchanges = {name: Exchange(name, encoded) for name in names}
    statuses: dict[str, int] = {}

    class Handler(EventHandler):  # type: ignore[misc]
        def ev_hup(self, worker: Any, node: str, rc: int) -> None:
            statuses[node] = rc

    task = task_self()
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    task.set_info("fanout", max(min(_AT_ONCE, descriptors // _DESCRIPTORS_FOR_EACH - 8), 1))
    task.set_info("connect_timeout", 0)  # so that the user's ConnectTimeout holds
    worker = _Worker(NodeSet(), Handler(), timeout, command=_script())
    for name, exchange in exchanges.items():
        worker.add(name, exchange, timeout)
    task.schedule(worker)
    try:
        task.resume()
    except OSError as error:
        raise Unreachable(msg("cannot run ssh: {reason}", reason=error.strerror)) from None
    return [exchange.outcome(statuses.get(name), timeout) for name, exchange in exchanges.items()]


def _is_this_node(name: str) -> bool:
    own = os.uname().nodename
    return name in (own, own.partition(".")[0])


def _script() -> str:
    """Tries rankwatch where it is here, as in a shared virtualenv, and then on the node's PATH."""
    beside_python = os.path.join(os.path.dirname(sys.executable), "rankwatch")
    places = [sys.argv[0], beside_python, shutil.which("rankwatch") or ""]
    found = [place for place in places if place.endswith("/rankwatch") and os.path.isfile(place)]
    here = shlex.quote(os.path.abspath(found[0])) if found else "rankwatch"
    arguments = f"why --hosts={REPLYING}"
    return (
        f"{here} {arguments}; status=$?; "
        f"case $status in 126|127) exec rankwatch {arguments};; esac; exit $status"
    )


class _Client(SshClient):  # type: ignore[misc]
    """ClusterShell's own would keep a line however long it gets."""

    exchange: Exchange

    def _build_cmd(self) -> tuple[list[str], dict[str, str]]:
        shell = ["sh", "-c", self.command]
        if _is_this_node(self.key):
            return shell, {}
        *ssh, node, _ = super()._build_cmd()[0]
        # Through sh, since the login shell may be csh or fish.
        return [*ssh, *_OPTIONS, "--", node, shlex.join(shell)], _NO_PROMPTS

    def _handle_read(self, stream: str) -> None:
        output = self._read(stream)
        if stream == self.worker.SNAME_STDERR:
            self.exchange.hear_errors(output)
        elif answer := self.exchange.hear(output, time.time_ns()):
            self._write(self.worker.SNAME_STDIN, answer)
        # Something that the login started may keep the connection open.
        if self.exchange.is_over:
            self.abort()


class _Worker(WorkerSsh):  # type: ignore[misc]
    def add(self, name: str, exchange: Exchange, timeout: int) -> None:
        client = _Client(name, self.command, self, stderr=True, timeout=timeout)
        client.exchange = exchange
        self._clients.append(client)
