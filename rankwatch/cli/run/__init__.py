"""`rankwatch run`: whatever goes wrong with the watching, the command runs as it would have."""

from argparse import Namespace

from rankwatch.cli.output import complain, describe_error
from rankwatch.cli.run.command import Command, cannot_run
from rankwatch.model.messages import msg


def main(arguments: Namespace) -> int:
    return run(
        arguments.command,
        arguments.report,
        arguments.tier,
        arguments.direct_output,
        arguments.on_event,
        arguments.hook,
    )


def run(
    command: list[str],
    report_path: str | None,
    tier: str | None,
    direct_output: bool = False,
    on_event: str | None = None,
    hook: bool = False,
) -> int:
    """Runs and watches the command. If the set-up fails, this process becomes the command."""
    original = Command(command)
    try:
        from rankwatch.cli.run.job import WatchedJob

        job = WatchedJob(command, report_path, tier, direct_output, on_event, hook)
    except Exception as error:
        complain(
            msg("cannot watch this job, but it still runs: {reason}", reason=describe_error(error))
        )
    else:
        return job.wait()
    original.restore_signals()
    status, reason = original.execute()
    complain(cannot_run(command[0], reason))
    return status
