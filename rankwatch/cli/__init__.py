"""The `rankwatch` command. Each subcommand is imported only when it runs."""

import sys

from rankwatch.cli.arguments import dispatch, parse
from rankwatch.cli.output import complain
from rankwatch.model.errors import RankwatchError


def main(argv: list[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    try:
        return dispatch(parse(sys.argv[1:] if argv is None else argv))
    except RankwatchError as error:
        complain(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`
        return 0
