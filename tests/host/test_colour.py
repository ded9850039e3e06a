"""Colour on a real terminal, and nowhere else."""

import re
import sys

import pytest

from support.screen import Screen

COLOUR = re.compile(r"\x1b\[(?:0|1|3[1236])m")
HOSTILE = r"raise ValueError('\x1b[2J\x1b]0;title\x07 [red]markup[/red]')"


def on_terminal(host, *arguments, **env):
    screen = Screen(host, "rankwatch", *arguments, columns=200, env=env)
    screen.finish()
    return screen.written.decode().replace("\r\n", "\n")


@pytest.mark.full
def test_colour_adds_nothing_but_colour(host):
    host.start_daemon("--tier", "procfs")
    shown = on_terminal(host, "run", "--", sys.executable, "-c", HOSTILE)
    verdict = shown.partition("- rankwatch -")[2]  # before it, the job itself has the terminal
    assert COLOUR.search(verdict) and "\x1b" not in COLOUR.sub("", verdict)
    for command in ("why", "jobs", "events", "doctor"):
        shown, piped = on_terminal(host, command), host.run("rankwatch", command).stdout
        assert COLOUR.search(shown), command
        assert (COLOUR.sub("", shown), "\x1b" in piped) == (piped, False)
    answer = host.run("rankwatch", "why").stdout
    for text in (verdict, answer):
        assert r"\x1b]0;title\x07 [red]markup[/red]" in text
    assert on_terminal(host, "why", NO_COLOR="1") == on_terminal(host, "why", TERM="dumb") == answer
    assert "\x1b" not in on_terminal(host, "why", "--json")


def test_why_loads_nothing_heavy(host):
    host.run("rankwatch", "run", "--tier", "procfs", "--", "false", check=False)
    timed = host.run(sys.executable, "-X", "importtime", "-m", "rankwatch", "why").stderr
    loaded = {line.rpartition("|")[2].strip() for line in timed.splitlines()}
    assert "rankwatch.render.answer" in loaded
    assert not loaded & {"rich", "shtab", "rankwatch.render.page", "rankwatch.render.top"}
