"""`rankwatch fleet`, and the fleet's side of `why --job` and `jobs`."""

from __future__ import annotations

import os
import signal
import sys
import time
from argparse import Namespace
from types import ModuleType

from rankwatch.cli.lookup import own_caller
from rankwatch.cli.output import as_json, complain, describe_error, paint_for, show, terminal_width
from rankwatch.client import NoDaemon
from rankwatch.client.node import NodeClient
from rankwatch.model.errors import BadRequest, RankwatchError, Unreachable
from rankwatch.model.fleet import ChangePage, NodeRow
from rankwatch.model.listings import JobRow
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.report import Report
from rankwatch.render import fleet as render
from rankwatch.sources.config import read_settings
from rankwatch.sources.node import host_name

_SECONDS_BETWEEN_READS_OF_A_STORE = 2.0


def init(arguments: Namespace) -> None:
    from rankwatch.fleet import schema

    with _driver().connect(_url(), with_schema=False) as database:
        earlier = schema.migrate(database, arguments.keep_days)
    if earlier:
        done = msg("The schema is up to date, version {version}.", version=schema.VERSION)
    else:
        done = msg("Created the schema, version {version}.", version=schema.VERSION)
    roles = (
        "    CREATE ROLE gpu01 LOGIN IN ROLE rankwatch_node;\n"
        "    CREATE ROLE alice LOGIN IN ROLE rankwatch_reader;"
    )
    show(
        join([join([done, msg("Give each node and each user a role:")]), roles], "\n\n"), sys.stdout
    )


def ship(arguments: Namespace) -> None:
    url = _url()
    _driver()
    from rankwatch.fleet.shipper import Shipper
    from rankwatch.sources.addresses import own_addresses

    interval = None if arguments.once else read_settings().fleet_seconds
    shipper = Shipper(url, host_name(), _changes, complain, interval, own_addresses())
    if not arguments.once:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # as pid 1 it would be ignored
        shipper.ship_forever()
    count = shipper.ship()
    done = plural(
        count,
        "Shipped {count} part of {host}.",
        "Shipped {count} parts of {host}.",
        host=host_name(),
    )
    show(done, sys.stdout)


def nodes(arguments: Namespace) -> int:
    if arguments.check is not None:
        return _check(arguments.check or host_name())
    found = _ranked(None)
    if arguments.json:
        show(as_json(found), sys.stdout)
    elif arguments.metrics:
        show(render.render_metrics(found), sys.stdout)
    else:
        show(render.render_nodes(found, terminal_width(), paint_for(sys.stdout)), sys.stdout)
    return 0


def _check(host: str) -> int:
    """Status 1 can get the node drained, so no error may end in that."""
    try:
        found = _ranked(host)
        if not found:
            raise Unreachable(
                msg("the fleet has no node {host} that this role may read", host=host)
            )
        show(render.render_check(found[0]), sys.stdout)
    except Exception as error:
        raise Unreachable(describe_error(error)) from None
    return int(found[0].state == "bad")


def _ranked(host: str | None) -> list[NodeRow]:
    with _driver().connect(_url()) as database:
        from rankwatch.fleet.bad_nodes import rank_nodes

        return rank_nodes(database, host)


def why(url: str, name: str) -> Report:
    with _driver().connect(url) as database:
        from rankwatch.fleet import reading

        return reading.why(database, name)


def jobs(url: str, limit: int) -> list[JobRow]:
    with _driver().connect(url) as database:
        from rankwatch.fleet import reading

        return reading.jobs(database, limit)


def _changes(after: str | None, wait: float) -> ChangePage:
    """Ask the daemon or, where there is none, read the store that `rankwatch run` has written."""
    try:
        return NodeClient().changes(after, wait=wait)
    except NoDaemon as absent:
        from rankwatch.store import Store, state_folder

        if not os.path.exists(os.path.join(state_folder(), "rankwatch.db")):
            raise RankwatchError(
                msg("{problem}, and {folder} has no records", problem=absent, folder=state_folder())
            ) from None
    from rankwatch.query.changes import changes_after  # late: all of diagnosis comes with it

    time.sleep(min(wait, _SECONDS_BETWEEN_READS_OF_A_STORE))
    store = Store(state_folder(), create=False)
    try:
        return changes_after(store, own_caller(), after, with_abandoned=True)
    finally:
        store.close()


def _url() -> str:
    if url := os.environ.get("RANKWATCH_FLEET_URL") or read_settings().fleet_url:
        return url
    raise BadRequest(
        msg(
            "no fleet is set; put a URL such as postgresql://HOST/rankwatch into "
            "RANKWATCH_FLEET_URL, or into fleet_url in the settings"
        )
    )


def _driver() -> ModuleType:
    try:
        from rankwatch.fleet import database
    except ImportError:
        raise BadRequest(
            msg(
                "the fleet needs psycopg: pip install 'psycopg[binary]' (rankwatch's extra 'fleet')"
            )
        ) from None
    return database
