"""`rankwatch completion`: a shell's script, made from the grammar."""

import argparse
import sys

import shtab

from rankwatch.cli.arguments import grammar
from rankwatch.cli.output import show

# Only ids get through, since the rest of the listing is a job's own text.
_LIST_JOBS = r"rankwatch jobs 2>/dev/null | sed -n 's/^\([0-9a-f]\{8\}\) .*/\1/p'"
_HELPERS = {
    "bash": f"""
_rankwatch_jobs() {{ compgen -W "$({_LIST_JOBS})" -- "$1"; }}
_rankwatch_command_or_file() {{
  [[ $previous_word == @(--|run) && $1 && $1 != */* ]] && compgen -c -- "$1"
  compgen -f -- "$1"
}}
""",
    "zsh": f"_rankwatch_jobs() {{ compadd -- $({_LIST_JOBS}) }}",
    "fish": f"function _rankwatch_jobs; {_LIST_JOBS}; end",
}
_JOBS = {"bash": "_rankwatch_jobs", "zsh": "_rankwatch_jobs", "fish": "(_rankwatch_jobs)"}
_COMMAND_LINE = {
    "bash": "_rankwatch_command_or_file",
    "zsh": "_normal",
    "fish": "(__fish_complete_subcommand --fcs-skip=2)",
}
_BY_METAVAR: dict[object, object] = {"FILE": shtab.FILE, "ID": _JOBS}


def print_completion(shell: str) -> None:
    parser, commands = grammar()
    for command in commands.values():
        for action in command._actions:
            is_rest = action.nargs == argparse.REMAINDER
            if completer := _COMMAND_LINE if is_rest else _BY_METAVAR.get(action.metavar):
                vars(action)["complete"] = completer
    show(shtab.complete(parser, shell, preamble=_HELPERS[shell]), sys.stdout)
