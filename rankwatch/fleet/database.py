"""Connects to the fleet's database, and turns its errors into one line with no secret."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import psycopg
from psycopg.conninfo import conninfo_to_dict

from rankwatch.fleet import schema
from rankwatch.model.errors import BadRequest, Unreachable
from rankwatch.model.messages import msg

Database: TypeAlias = psycopg.Connection[tuple[Any, ...]]

# Where the URL and libpq's variables say nothing. A server that vanishes must not hang a client.
_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 30, "tcp_user_timeout": 60_000}
# Never with the text itself: a password with a stray @ or / is read as a part of the host.
_MALFORMED = msg(
    "the fleet's URL cannot be read; write postgresql://USER@HOST:PORT/DATABASE, with any @ : / ? "
    "% in a password percent-encoded"
)
_LONGEST_REASON = 300


@contextlib.contextmanager
def connect(url: str, with_schema: bool = True) -> Iterator[Database]:
    """Yield a connection that commits each statement, unless it is in a transaction."""
    options = _options(url)
    try:
        with psycopg.connect(**options, autocommit=True, prepare_threshold=None) as database:
            if with_schema:
                schema.check(database)
            yield database
    except psycopg.errors.InsufficientPrivilege as error:
        raise BadRequest(
            msg(
                "the fleet's database refuses this role: {reason}. Reading jobs needs the role "
                "rankwatch_reader, shipping needs rankwatch_node, and listing nodes needs "
                "rankwatch_admin",
                reason=reason_of(error),
            )
        ) from None
    except psycopg.Error as error:
        raise Unreachable(
            msg("cannot use the fleet's database: {reason}", reason=reason_of(error))
        ) from None


def reason_of(error: psycopg.Error) -> str:
    lines = (error.diag.message_primary or str(error)).strip().splitlines()
    first = next(iter(lines), type(error).__name__).removeprefix("connection failed: ")
    return " ".join(first.split())[:_LONGEST_REASON]


def _options(url: str) -> dict[str, Any]:
    try:
        options = conninfo_to_dict(url.strip())
    except (psycopg.Error, UnicodeError):
        raise BadRequest(_MALFORMED) from None
    host, port, name = (str(options.get(key, "")) for key in ("host", "port", "dbname"))
    if "@" in host[1:] + name or (not port.replace(",", "").isdigit() and port.strip(",")):
        raise BadRequest(_MALFORMED)
    defaults = dict(_DEFAULTS, fallback_application_name="rankwatch", client_encoding="utf8")
    if "PGCONNECT_TIMEOUT" in os.environ:
        del defaults["connect_timeout"]
    return defaults | options
