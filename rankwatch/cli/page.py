"""`why --html`."""

import os
import sys

from rankwatch import __version__
from rankwatch.cli.output import complain, show
from rankwatch.model.errors import BadRequest
from rankwatch.model.report import Report
from rankwatch.render.page import render_page


def check_target(path: str, inputs: list[str | None]) -> None:
    """A slip must not cost the only log of a failure."""
    if not path:
        raise BadRequest("--html needs a file's name, or - for standard output")
    if path.isdigit():
        raise BadRequest(f"--html takes a file, as in: rankwatch why {path} --html why.html")
    if path == "-" or not os.path.isfile(path):
        return
    for each in filter(None, inputs):
        read = "/dev/stdin" if each == "-" else each
        if os.path.exists(read) and os.path.samefile(read, path):
            raise BadRequest(f"--html would overwrite {path}, which is being read")


def write_page(report: Report, path: str) -> None:
    page = render_page(report, __version__)
    if path == "-":
        show(page, sys.stdout)
        return
    try:
        with open(path, "w", encoding="ascii") as file:
            show(page, file)
    except OSError as error:
        raise BadRequest(f"the page cannot be written to {path}: {error.strerror}") from None
    complain(f"wrote {path}")
