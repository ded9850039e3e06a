"""Asks the daemon, or else the caller's own store."""

from __future__ import annotations

import os

from rankwatch.client import NoDaemon
from rankwatch.client.node import NodeClient
from rankwatch.model.errors import NotFound, Unreachable
from rankwatch.model.lookup import Caller
from rankwatch.model.messages import msg
from rankwatch.model.report import Report
from rankwatch.model.requests import TakeStacks, Why

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.model.listings import JobStacks
    from rankwatch.query.reports import Queries

# What `why --hosts` is given on a node that another asks. No host can be called that.
REPLYING = ":reply"


def ask_why(query: Why) -> Report:
    try:
        return NodeClient().why(query.pid, job=query.job)
    except NoDaemon as absent:
        return own_store(absent).why(query)
    except NotFound as unknown:
        # The job may have run before the daemon was there.
        try:
            return own_store(unknown).why(query)
        except Unreachable:
            raise unknown from None


def ask_stacks(query: TakeStacks, deadline: float) -> list[JobStacks]:
    try:
        return NodeClient(timeout=deadline).stacks(query.pid, job=query.job)
    except NoDaemon as absent:
        from rankwatch.daemon.collect.stacks import take_without_daemon

        own = own_store(absent)
        return take_without_daemon(query, own.caller, own.unfinished_evidence())


def own_store(reason: Exception) -> Queries:
    from rankwatch.query.reports import Queries
    from rankwatch.store import Store, state_folder

    folder = state_folder()
    if not Store.may_exist(folder):
        raise Unreachable(
            msg(
                "{problem}, and {folder} has no records; watch jobs with `rankwatch run -- "
                "COMMAND`",
                problem=reason,
                folder=folder,
            )
        )
    return Queries(own_caller(), [], Store(folder, create=False))


def own_caller() -> Caller:
    return Caller(os.geteuid(), os.getpid(), os.stat("/proc/self/ns/pid").st_ino)
