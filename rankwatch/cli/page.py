"""`why --html`."""

import contextlib
import os
import sys

from rankwatch import __version__
from rankwatch.cli.output import complain, show
from rankwatch.cli.saving import save
from rankwatch.model.errors import BadRequest
from rankwatch.model.report import Report
from rankwatch.render.page import render_page

_START_OF_A_PAGE = b"<!doctype html"


def check_target(path: str) -> None:
    """A slip must not cost the only log or bundle of a failure."""
    if not path:
        raise BadRequest("--html needs a file's name, or - for standard output")
    if path.isdigit():
        raise BadRequest(f"--html takes a file, as in: rankwatch why {path} --html why.html")
    if path == "-" or not os.path.isfile(path):
        return
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(_START_OF_A_PAGE)).lower() in (b"", _START_OF_A_PAGE):
            return
    raise BadRequest(f"--html would overwrite {path}, which is not a page")


def write_page(report: Report, path: str) -> None:
    page = render_page(report, __version__)
    if path == "-":
        show(page, sys.stdout)
        return
    save(f"{page}\n".encode("ascii", "backslashreplace"), path)
    complain(f"wrote {path}")
