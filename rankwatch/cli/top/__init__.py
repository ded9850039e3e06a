"""`rankwatch top`."""

import os
import sys
from argparse import Namespace

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rankwatch.cli.output import as_json, is_screen, paint_for, show
from rankwatch.cli.top.polling import Poller, read_ranks
from rankwatch.cli.top.terminal import Terminal
from rankwatch.render.colour import plain
from rankwatch.render.top import Reading, render_frame

_WIDTH_OF_A_PIPE = 120
_STYLES = {
    "": "", "strong": "bold", "label": "cyan", "good": "green", "warning": "yellow", "bad": "red",
}  # fmt: skip


def main(arguments: Namespace) -> None:
    top(arguments.interval, arguments.once, arguments.json)


def top(interval: float, once: bool, json: bool) -> None:
    reading = read_ranks()
    if json:
        show(as_json(reading.rows), sys.stdout)
    elif once or not is_screen(sys.stdout):
        paint = paint_for(sys.stdout)
        lines = render_frame(reading, _size()[0], None, _is_unicode())
        show("\n".join("".join(paint(*span) for span in line) for line in lines), sys.stdout)
    else:
        _show_live(reading, interval)


def _show_live(first: Reading, interval: float) -> None:
    console = Console(
        force_terminal=True,
        force_interactive=True,
        color_system=None if paint_for(sys.stdout) is plain else "standard",
    )
    terminal = Terminal()
    poller = Poller(first, interval, terminal.wake)
    while True:
        live = Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False)
        with terminal.taking_keys(), live:
            wish = "draw"
            while wish == "draw":
                # Otherwise COLUMNS and LINES in the environment would hide a resize.
                console.size = width, height = _size()
                live.update(_frame(poller.latest, width, height, console.encoding), refresh=True)
                wish = terminal.wait()
        if wish == "quit":
            return
        terminal.suspend()


def _frame(reading: Reading, width: int, height: int, encoding: str) -> Text:
    frame = Text(no_wrap=True, overflow="crop")
    for index, line in enumerate(render_frame(reading, width, height, _is_unicode())):
        frame.append("\n" * bool(index))
        for text, tone in line:
            frame.append(text.encode(encoding, "replace").decode(encoding), _STYLES[tone])
    return frame


def _size() -> tuple[int, int]:
    try:
        columns, lines = os.get_terminal_size(1)
    except OSError:
        return _WIDTH_OF_A_PIPE, 24
    return columns or 80, lines or 24


def _is_unicode() -> bool:
    return bool(sys.stdout and sys.stdout.encoding.lower().startswith("utf"))
