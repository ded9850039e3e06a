"""The `rankwatch` command. Each subcommand is imported only when it runs."""

import sys

from rankwatch.cli.arguments import parse
from rankwatch.cli.output import complain
from rankwatch.model.errors import RankwatchError


def main(argv: list[str] | None = None) -> int:
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        if arguments.subcommand == "run":
            from rankwatch.cli.run import run

            return run(
                arguments.command,
                arguments.report,
                arguments.tier,
                arguments.direct_output,
                arguments.on_event,
            )
        if arguments.subcommand == "daemon":
            from rankwatch.daemon.runtime import run_and_exit
            from rankwatch.daemon.service import serve

            run_and_exit(lambda: serve(arguments.under, arguments.tier))
        if arguments.subcommand in ("install", "uninstall"):
            from rankwatch.cli.installing import install, uninstall

            return install() if arguments.subcommand == "install" else uninstall()
        if arguments.subcommand == "doctor":
            from rankwatch.cli.doctor import doctor

            doctor(arguments.json)
            return 0
        if arguments.subcommand == "top":
            from rankwatch.cli.top import top

            top(arguments.interval, arguments.once, arguments.json)
            return 0
        if arguments.subcommand == "completion":
            from rankwatch.cli.completion import print_completion

            print_completion(arguments.shell)
            return 0
        if arguments.subcommand == "bundle":
            from rankwatch.cli.bundle import write_bundle

            write_bundle(arguments)
            return 0

        from rankwatch.cli.reading import read

        read(arguments)
    except RankwatchError as error:
        complain(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`
        pass
    return 0
