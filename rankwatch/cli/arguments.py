"""The command line's grammar, and the function behind each subcommand."""

from __future__ import annotations

import argparse
from importlib import import_module

from rankwatch import __version__
from rankwatch.model.errors import BadRequest
from rankwatch.model.messages import msg
from rankwatch.model.text import printable
from rankwatch.model.tiers import TIERS
from rankwatch.render.language import catalogue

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

    def format_help(self) -> str:
        if catalogue():
            from rankwatch.cli.help import TranslatingFormatter

            self.formatter_class = TranslatingFormatter
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        from rankwatch.cli.help import usage_error

        raise BadRequest(
            msg("{problem} (see {command} --help)", problem=usage_error(message), command=self.prog)
        )


def parse(argv: list[str]) -> argparse.Namespace:
    parser, commands = grammar()
    arguments = parser.parse_args(argv)
    if arguments.subcommand == "run":
        if arguments.command[:1] == ["--"]:
            del arguments.command[0]
        if not arguments.command:
            commands["run"].error(msg("no command to run, as in: rankwatch run -- python train.py"))
    return arguments


def dispatch(arguments: argparse.Namespace) -> int:
    """Imports and runs the subcommand. Returns its exit status."""
    module, _, function = arguments.handler.partition(":")
    return getattr(import_module(f"rankwatch.cli.{module}"), function)(arguments) or 0


def grammar() -> tuple[_Parser, dict[str, _Parser]]:
    """Returns the parser, and that of each command by its name."""
    parser = _Parser(
        prog="rankwatch",
        description=msg("Says why a rank of a training job died."),
        epilog=msg(
            "Set RANKWATCH_LANG=zh_CN for Chinese, or RANKWATCH_LANG=en for English. By default, "
            "the locale decides (LANG)."
        ),
    )
    parser.add_argument("--version", action="version", version=f"rankwatch {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)

    def add(name: str, purpose: str, **options: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose, **options)
        command.set_defaults(handler=_HANDLERS[name])
        return command

    run = add(
        "run",
        msg("watch one command, and exit with its status"),
        usage="rankwatch run [OPTIONS] -- COMMAND...",
    )
    run.add_argument("--report", metavar="FILE", help=msg("write the JSON report, also on success"))
    run.add_argument(
        "--on-event",
        metavar="COMMAND",
        help=msg(
            "a shell command to run for each event, such as a rank's death; it gets the event as "
            "JSON on stdin"
        ),
    )
    run.add_argument(
        "--direct-output",
        action="store_true",
        help=msg(
            "without eBPF, do not copy the job's output through rankwatch; the output is then "
            "read only if it goes to a file"
        ),
    )
    run.add_argument(
        "--hook",
        action="store_true",
        help=msg(
            "without eBPF, load a small module into the job's Python that records exceptions and "
            "the line of a crash"
        ),
    )
    run.add_argument("command", nargs=argparse.REMAINDER, help=msg("the job's command line"))

    daemon = add("daemon", msg("watch every job on this node"))
    daemon.add_argument(
        "--under", metavar="PID", type=_positive, help=msg("watch only PID and its descendants")
    )
    for watcher in (run, daemon):
        watcher.add_argument("--tier", choices=TIERS, help=msg("default: the best that works here"))

    why = add("why", msg("explain a process, a job, or your latest failure, stall or slowdown"))
    stacks = add("stacks", msg("show where the ranks of running jobs are, without pausing them"))
    bundle = add(
        "bundle",
        msg("save a job's evidence to share, with secrets masked; by default your latest failure"),
    )
    bundle.add_argument(
        "-o", "--output", metavar="FILE", help=msg("default: rankwatch-ID.json.gz; - for a pipe")
    )
    subjects = {
        command: command.add_mutually_exclusive_group() for command in (why, stacks, bundle)
    }
    for subject in subjects.values():
        subject.add_argument(
            "pid",
            metavar="PID",
            type=_pid,
            nargs="?",
            help=msg("the pid of a rank, worker or launcher"),
        )
        subject.add_argument(
            "--job",
            metavar="ID",
            type=printable,
            help=msg(
                "a job id from `rankwatch jobs` (or its first characters), a Slurm id, or "
                "NAMESPACE/NAME"
            ),
        )
    subjects[why].add_argument(
        "--log",
        metavar="FILE",
        nargs="+",
        action="extend",
        help=msg("the job's output: files, a folder, or - for a pipe"),
    )
    subjects[why].add_argument(
        "--bundle", metavar="FILE", help=msg("a file from `rankwatch bundle`")
    )
    nodes = why.add_mutually_exclusive_group()
    nodes.add_argument(
        "--hosts",
        metavar="NODESET",
        nargs="?",
        const="",
        help=msg(
            "ask these nodes over ssh, as in 'gpu[01-64]'; with no value, the nodes of the Slurm "
            "allocation"
        ),
    )
    nodes.add_argument("--hostfile", metavar="FILE", help=msg("ask the nodes that this file lists"))
    why.add_argument(
        "--timeout", metavar="SECONDS", type=_positive, help=msg("how long to wait for the nodes")
    )

    ps = add("ps", msg("list the ranks of running jobs"))
    top = add("top", msg("show the ranks of running jobs, live; q quits"))
    top.add_argument(
        "--interval",
        metavar="SECONDS",
        type=_interval,
        default=2.0,
        help=msg("time between updates; default: 2"),
    )
    top.add_argument("--once", action="store_true", help=msg("print once, with every rank"))
    jobs = add("jobs", msg("list recent jobs and how they ended"))
    events = add("events", msg("list recent deaths, stalls, slowdowns and memory warnings"))
    for lister in (jobs, events):
        lister.add_argument(
            "--limit",
            metavar="N",
            type=_positive,
            default=20,
            help=msg("how many to list; default: 20"),
        )
    jobs.add_argument(
        "--local",
        action="store_true",
        help=msg("list only this node's jobs, even if a fleet is set"),
    )
    events.add_argument("-f", "--follow", action="store_true", help=msg("keep printing new events"))
    doctor = add("doctor", msg("show what rankwatch can see on this machine, and how to see more"))
    selftest = add(
        "selftest", msg("cause small failures on this machine, and check rankwatch's answers")
    )
    selftest.add_argument(
        "--gpu", action="store_true", help=msg("also test with CUDA and NCCL, on idle GPUs")
    )
    selftest.add_argument(
        "--python", metavar="PATH", help=msg("the Python with PyTorch, for --gpu")
    )
    selftest.add_argument(
        "--output", metavar="DIR", help=msg("an empty folder for bundles and logs")
    )
    selftest.add_argument(
        "--slow", action="store_true", help=msg("wait ten times as long, for an emulated machine")
    )
    formats = why.add_mutually_exclusive_group()
    for reader in (formats, stacks, ps, top, jobs, events, doctor, selftest):
        reader.add_argument("--json", action="store_true", help=msg("print JSON"))
    formats.add_argument(
        "--html", metavar="FILE", help=msg("write an HTML page to share; - for stdout")
    )

    _add_fleet_commands(
        add("fleet", msg("keep many nodes' jobs in PostgreSQL, and find bad nodes"))
    )
    agent = add("kubernetes-agent", msg("post verdicts as Events on pods; the Helm chart runs it"))
    agent.add_argument(
        "--metrics-port",
        metavar="PORT",
        type=_positive,
        help=msg("serve the daemon's metrics_file"),
    )
    add("slurm-epilog", msg("write a job's verdict to its output and to sacct; for Slurm's Epilog"))
    add("install", msg("write the systemd unit"))
    add("uninstall", msg("stop the service and undo install; records are kept"))
    completion = add("completion", msg("print the script for tab completion in a shell"))
    completion.add_argument(
        "shell",
        choices=("bash", "zsh", "fish"),
        help=msg("as in: source <(rankwatch completion bash)"),
    )
    return parser, commands.choices


def _add_fleet_commands(fleet: argparse.ArgumentParser) -> None:
    commands = fleet.add_subparsers(dest="action", metavar="COMMAND", required=True)

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(handler=f"fleet:{name}")
        return command

    add("init", msg("create the schema, or bring it up to date")).add_argument(
        "--keep-days",
        metavar="N",
        type=_days,
        help=msg("how many days jobs are kept; initially 90"),
    )
    add("ship", msg("send this node's job records to the fleet's database")).add_argument(
        "--once", action="store_true", help=msg("send what is new, and exit")
    )
    nodes = add("nodes", msg("list nodes and GPUs by how many failures they caused"))
    formats = nodes.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help=msg("print JSON"))
    formats.add_argument("--metrics", action="store_true", help=msg("print Prometheus metrics"))
    formats.add_argument(
        "--check",
        metavar="NODE",
        nargs="?",
        const="",
        type=printable,
        help=msg("print one line about NODE (default: this node); exit with 1 if it is bad"),
    )


def _days(text: str) -> int:
    if (days := _positive(text)) > 36500:
        raise argparse.ArgumentTypeError(msg("{number} is more than 36500", number=days))
    return days


def _pid(text: str) -> int:
    try:
        return _positive(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(
            msg("{problem}; a job's id or name goes after --job", problem=error)
        ) from None


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text)):
        raise argparse.ArgumentTypeError(
            msg("{value} is not a positive whole number", value=repr(text))
        )
    return int(text)


def _interval(text: str) -> float:
    try:
        if 0.1 <= (seconds := float(text)) <= 3600:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        msg("{value} is not a number from 0.1 to 3600", value=repr(text))
    )
