"""`why --html`."""

import contextlib
import io
import os
import sys

from rankwatch import __version__
from rankwatch.cli.output import complain, show
from rankwatch.cli.saving import save
from rankwatch.model.errors import BadRequest
from rankwatch.model.messages import msg
from rankwatch.model.report import Report
from rankwatch.render.page import render_page

_START_OF_A_PAGE = b"<!doctype html"


def check_target(path: str) -> None:
    """A slip must not cost the only log or bundle of a failure."""
    if not path:
        raise BadRequest(msg("--html needs a file's name, or - for standard output"))
    if path.isdigit():
        raise BadRequest(
            msg("--html takes a file, as in: rankwatch why {pid} --html why.html", pid=path)
        )
    if path == "-" or not os.path.isfile(path):
        return
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(_START_OF_A_PAGE)).lower() in (b"", _START_OF_A_PAGE):
            return
    raise BadRequest(msg("--html would overwrite {path}, which is not an HTML page", path=path))


def write_page(report: Report, path: str) -> None:
    page = render_page(report, __version__)
    if path == "-":
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # as the page says, whatever the locale
        show(page, sys.stdout)
        return
    save(f"{page}\n".encode(), path)
    complain(msg("wrote {path}", path=path))
