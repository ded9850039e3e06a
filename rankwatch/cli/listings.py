"""`rankwatch jobs`, `ps`, `events` and `stacks`."""

from __future__ import annotations

import sys
from argparse import Namespace

from rankwatch.cli.by_name import all_jobs
from rankwatch.cli.lookup import ask_stacks, own_store
from rankwatch.cli.output import as_json, paint_for, show, terminal_width
from rankwatch.client import NoDaemon
from rankwatch.client.node import NodeClient
from rankwatch.model.requests import TakeStacks
from rankwatch.render.listings import render_events, render_jobs, render_ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from rankwatch.model.listings import JobRow
    from rankwatch.query.reports import Queries
    from rankwatch.render.colour import Paint

    T = TypeVar("T")

_STACKS_DEADLINE = 60.0


def list_jobs(arguments: Namespace) -> None:
    def of_this_node() -> list[JobRow]:
        return _ask(lambda source: source.jobs(arguments.limit))

    jobs = of_this_node() if arguments.local else all_jobs(of_this_node, arguments.limit)
    _show(jobs, arguments, lambda paint: render_jobs(jobs, terminal_width(), paint))


def list_ranks(arguments: Namespace) -> None:
    ranks = _ask(lambda source: source.ranks())
    _show(ranks, arguments, lambda paint: render_ranks(ranks, terminal_width(), paint))


def list_events(arguments: Namespace) -> None:
    if arguments.follow:
        from rankwatch.cli.events import follow

        follow(arguments.limit, arguments.json)
    else:
        events = _ask(lambda source: source.recent_events(arguments.limit))
        _show(events, arguments, lambda paint: render_events(events, paint))


def list_stacks(arguments: Namespace) -> None:
    from rankwatch.render.stalls import render_stacks

    stacks = ask_stacks(TakeStacks(arguments.pid, arguments.job), _STACKS_DEADLINE)
    _show(stacks, arguments, lambda paint: render_stacks(stacks, paint))


def _ask(query: Callable[[NodeClient | Queries], T]) -> T:
    try:
        return query(NodeClient())
    except NoDaemon as absent:
        return query(own_store(absent))


def _show(rows: object, arguments: Namespace, render: Callable[[Paint], str]) -> None:
    show(as_json(rows) if arguments.json else render(paint_for(sys.stdout)), sys.stdout)
