"""The command line's grammar, and the function behind each subcommand."""

from __future__ import annotations

import argparse
from importlib import import_module

from rankwatch import __version__
from rankwatch.model.errors import BadRequest
from rankwatch.model.text import printable
from rankwatch.model.tiers import TIERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# As module:function, so that only the module of the subcommand that runs is imported.
_HANDLERS = {
    "run": "run:main",
    "daemon": "daemon:main",
    "why": "why:main",
    "stacks": "listings:list_stacks",
    "bundle": "bundle:write_bundle",
    "ps": "listings:list_ranks",
    "top": "top:main",
    "jobs": "listings:list_jobs",
    "events": "listings:list_events",
    "fleet": "fleet:init",  # each of its commands has its own
    "kubernetes-agent": "kubernetes:main",
    "slurm-epilog": "slurm:epilog",
    "doctor": "doctor:main",
    "selftest": "selftest:main",
    "install": "installing:main",
    "uninstall": "installing:main",
    "completion": "completion:main",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A fixed width spares every command the import of shutil.
        super().__init__(
            formatter_class=lambda prog: argparse.HelpFormatter(prog, width=80),
            allow_abbrev=False,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        raise BadRequest(f"{message} (see {self.prog} --help)")


def parse(argv: list[str]) -> argparse.Namespace:
    parser, commands = grammar()
    arguments = parser.parse_args(argv)
    if arguments.subcommand == "run":
        if arguments.command[:1] == ["--"]:
            del arguments.command[0]
        if not arguments.command:
            commands["run"].error("no command to run, as in: rankwatch run -- python train.py")
    return arguments


def dispatch(arguments: argparse.Namespace) -> int:
    """Imports and runs the subcommand. Returns its exit status."""
    module, _, function = arguments.handler.partition(":")
    return getattr(import_module(f"rankwatch.cli.{module}"), function)(arguments) or 0


def grammar() -> tuple[_Parser, dict[str, _Parser]]:
    """Returns the parser, and that of each command by its name."""
    parser = _Parser(prog="rankwatch", description="Says why a rank of a training job died.")
    parser.add_argument("--version", action="version", version=f"rankwatch {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)

    def add(name: str, purpose: str, **options: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose, **options)
        command.set_defaults(handler=_HANDLERS[name])
        return command

    run = add(
        "run",
        "watch one command; exits as the command does",
        usage="rankwatch run [OPTIONS] -- COMMAND...",
    )
    run.add_argument("--report", metavar="FILE", help="write the JSON report, also on success")
    run.add_argument(
        "--on-event",
        metavar="COMMAND",
        help="a shell command that gets each event, such as a death, as JSON on its input",
    )
    run.add_argument(
        "--direct-output",
        action="store_true",
        help="without eBPF, put no copier into the output; it is then read only from a file",
    )
    run.add_argument(
        "--hook",
        action="store_true",
        help="without eBPF, load a small module into the job's Python "
        "that records exceptions and the line of a crash",
    )
    run.add_argument("command", nargs=argparse.REMAINDER, help="the job's command line")

    daemon = add("daemon", "watch every job on this node")
    daemon.add_argument(
        "--under", metavar="PID", type=_positive, help="watch only PID and what descends from it"
    )
    for watcher in (run, daemon):
        watcher.add_argument("--tier", choices=TIERS, help="default: the best that works here")

    why = add("why", "explain a process, a job, or your latest failure, stall or slowdown")
    stacks = add("stacks", "show where the ranks of running jobs are, without pausing them")
    bundle = add("bundle", "save the masked evidence of a job, or of your latest failure, to share")
    bundle.add_argument(
        "-o", "--output", metavar="FILE", help="default: rankwatch-ID.json.gz; - for a pipe"
    )
    subjects = {
        command: command.add_mutually_exclusive_group() for command in (why, stacks, bundle)
    }
    for subject in subjects.values():
        subject.add_argument(
            "pid", metavar="PID", type=_pid, nargs="?", help="of a rank, worker or launcher"
        )
        subject.add_argument(
            "--job",
            metavar="ID",
            type=printable,
            help="an id from `rankwatch jobs` or its start, a Slurm id, or NAMESPACE/NAME",
        )
    subjects[why].add_argument(
        "--log",
        metavar="FILE",
        nargs="+",
        action="extend",
        help="the job's output: files, a folder, or - for a pipe",
    )
    subjects[why].add_argument("--bundle", metavar="FILE", help="what `rankwatch bundle` wrote")
    nodes = why.add_mutually_exclusive_group()
    nodes.add_argument(
        "--hosts",
        metavar="NODESET",
        nargs="?",
        const="",
        help="ask these nodes over ssh, as in 'gpu[01-64]'; alone, those of the Slurm allocation",
    )
    nodes.add_argument("--hostfile", metavar="FILE", help="ask the nodes that this file lists")
    why.add_argument(
        "--timeout", metavar="SECONDS", type=_positive, help="how long to wait for the nodes"
    )

    ps = add("ps", "list the ranks of running jobs")
    top = add("top", "show the ranks of running jobs, live; q quits")
    top.add_argument(
        "--interval",
        metavar="SECONDS",
        type=_interval,
        default=2.0,
        help="between frames; default: 2",
    )
    top.add_argument("--once", action="store_true", help="print one frame, with every rank")
    jobs = add("jobs", "list recent jobs and how they ended")
    events = add("events", "list recent deaths, stalls, slowdowns and memory warnings")
    for lister in (jobs, events):
        lister.add_argument("--limit", metavar="N", type=_positive, default=20, help="default: 20")
    jobs.add_argument("--local", action="store_true", help="of this node, even if a fleet is set")
    events.add_argument(
        "-f", "--follow", action="store_true", help="go on with new events as they come"
    )
    doctor = add("doctor", "say what can be seen here, and how to see more")
    selftest = add("selftest", "make small failures happen here, and check the answers")
    selftest.add_argument(
        "--gpu", action="store_true", help="also with CUDA and NCCL, on idle GPUs"
    )
    selftest.add_argument("--python", metavar="PATH", help="the Python with PyTorch, for --gpu")
    selftest.add_argument("--output", metavar="DIR", help="an empty folder for bundles and logs")
    selftest.add_argument("--slow", action="store_true", help="wait ten times as long, if emulated")
    formats = why.add_mutually_exclusive_group()
    for reader in (formats, stacks, ps, top, jobs, events, doctor, selftest):
        reader.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--html", metavar="FILE", help="write a page to share; - for stdout")

    _add_fleet_commands(add("fleet", "keep many nodes' jobs in PostgreSQL, and find bad nodes"))
    agent = add("kubernetes-agent", "post verdicts as Events on pods; the Helm chart runs it")
    agent.add_argument(
        "--metrics-port", metavar="PORT", type=_positive, help="serve the daemon's metrics_file"
    )
    add("slurm-epilog", "give a job's verdict to its output and to sacct; for Slurm's Epilog")
    add("install", "write the systemd unit")
    add("uninstall", "stop the service and undo install; records are kept")
    completion = add("completion", "print the script that completes these commands in a shell")
    completion.add_argument(
        "shell", choices=("bash", "zsh", "fish"), help="as in: source <(rankwatch completion bash)"
    )
    return parser, commands.choices


def _add_fleet_commands(fleet: argparse.ArgumentParser) -> None:
    commands = fleet.add_subparsers(dest="action", metavar="COMMAND", required=True)

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(handler=f"fleet:{name}")
        return command

    add("init", "create the schema, or bring it up to date").add_argument(
        "--keep-days", metavar="N", type=_days, help="how long jobs are kept; at first 90"
    )
    add("ship", "send this node's parts of jobs").add_argument(
        "--once", action="store_true", help="send what is new, and exit"
    )
    nodes = add("nodes", "rank nodes and GPUs by the failures that were their own fault")
    formats = nodes.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--metrics", action="store_true", help="print Prometheus metrics")
    formats.add_argument(
        "--check",
        metavar="NODE",
        nargs="?",
        const="",
        type=printable,
        help="print one line on this node, or that one; exit with 1 if it is bad",
    )


def _days(text: str) -> int:
    if (days := _positive(text)) > 36500:
        raise argparse.ArgumentTypeError(f"{days} is more than 36500")
    return days


def _pid(text: str) -> int:
    try:
        return _positive(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}; a job's id or name goes after --job") from None


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _interval(text: str) -> float:
    try:
        if 0.1 <= (seconds := float(text)) <= 3600:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.1 to 3600")
