"""The commands that only read: from the daemon, or else from the caller's own store."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from rankwatch.cli.output import as_json, paint_for, show
from rankwatch.client import Client, NoDaemon
from rankwatch.model.errors import BadRequest, NotFound, Unreachable
from rankwatch.model.report import Report
from rankwatch.model.requests import TakeStacks, Why

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from rankwatch.model.listings import JobStacks
    from rankwatch.query.reports import Queries

    T = TypeVar("T")

_STACKS_DEADLINE = 60.0
# What `why --hosts` is given on a node that another asks. No host can be called that.
REPLYING = ":reply"


def read(arguments: Namespace) -> None:
    if arguments.subcommand == "why" and arguments.hosts == REPLYING:
        from rankwatch.cli.hosts.remote import reply_to_the_asker

        reply_to_the_asker()
        return

    if arguments.subcommand == "why" and arguments.html is not None:
        from rankwatch.cli.page import check_target, write_page

        check_target(arguments.html)
        write_page(_explain(arguments), arguments.html)
        return

    if arguments.subcommand == "events" and arguments.follow:
        from rankwatch.cli.events import follow

        follow(arguments.limit, arguments.json)
        return

    paint = paint_for(sys.stdout)
    if arguments.subcommand == "why":
        from rankwatch.render.answer import render_answer

        report = _explain(arguments)
        show(as_json(report) if arguments.json else render_answer(report, paint), sys.stdout)
        return

    if arguments.subcommand == "stacks":
        from rankwatch.render.stalls import render_stacks

        stacks = ask_stacks(TakeStacks(arguments.pid, arguments.job), _STACKS_DEADLINE)
        show(as_json(stacks) if arguments.json else render_stacks(stacks, paint), sys.stdout)
        return

    from rankwatch.render.listings import render_events, render_jobs, render_ranks

    if arguments.subcommand == "jobs":
        jobs = _list(lambda source: source.jobs(arguments.limit))
        show(as_json(jobs) if arguments.json else render_jobs(jobs, _width(), paint), sys.stdout)
    elif arguments.subcommand == "events":
        events = _list(lambda source: source.recent_events(arguments.limit))
        show(as_json(events) if arguments.json else render_events(events, paint), sys.stdout)
    else:
        ranks = _list(lambda source: source.ranks())
        show(as_json(ranks) if arguments.json else render_ranks(ranks, _width(), paint), sys.stdout)


def _explain(arguments: Namespace) -> Report:
    if arguments.bundle is not None:
        from rankwatch.cli.bundle import explain_bundle

        return explain_bundle(arguments)
    if arguments.hosts is not None or arguments.hostfile is not None:
        from rankwatch.cli.hosts import why_across_nodes

        return why_across_nodes(arguments)
    if arguments.timeout:
        raise BadRequest("--timeout is the wait for other nodes; give --hosts or --hostfile too")
    if arguments.log is None:
        return ask_why(Why(arguments.pid, arguments.job))

    from rankwatch.cli.logs import explain_log

    return explain_log(arguments.log, own_store)


def _list(ask: Callable[[Client | Queries], T]) -> T:
    try:
        return ask(Client())
    except NoDaemon as absent:
        return ask(own_store(absent))


def ask_why(query: Why) -> Report:
    try:
        return Client().why(query.pid, job=query.job)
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
        return Client(timeout=deadline).stacks(query.pid, job=query.job)
    except NoDaemon as absent:
        from rankwatch.daemon.collect.stacks import take_without_daemon

        own = own_store(absent)
        return take_without_daemon(query, own.caller, own.unfinished_evidence())


def own_store(reason: Exception) -> Queries:
    from rankwatch.model.lookup import Caller
    from rankwatch.query.reports import Queries
    from rankwatch.store import Store, state_folder

    folder = state_folder()
    if not Store.may_exist(folder):
        raise Unreachable(
            f"{reason}, and {folder} has no records; watch jobs with `rankwatch run -- COMMAND`"
        )
    caller = Caller(os.geteuid(), os.getpid(), os.stat("/proc/self/ns/pid").st_ino)
    return Queries(caller, [], Store(folder, create=False))


def _width() -> int:
    try:
        return os.get_terminal_size().columns or 80
    except OSError:
        return 200
