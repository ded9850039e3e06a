"""Chooses and names the death that began a failure. A launcher's own choice only breaks ties."""

import ast
import re
import shlex
from collections import Counter
from functools import cached_property
from signal import SIGABRT, SIGKILL, SIGTERM

from rankwatch.diagnosis.logs.death import Death
from rankwatch.diagnosis.logs.errors import nature_of, with_chains
from rankwatch.diagnosis.logs.hangs import Hang, compare_timeouts
from rankwatch.diagnosis.logs.last_failure import EXITS, INNER, Episode
from rankwatch.diagnosis.logs.processes import gather
from rankwatch.model.logs import Clue, Log, Stamp
from rankwatch.model.masking import mask_command
from rankwatch.model.messages import msg
from rankwatch.model.report import Frame
from rankwatch.model.text import name_pid, printable, program_name, sentence, signal_name

# From the likeliest beginning to a mere consequence.
(
    _STOPPED_FROM_OUTSIDE,
    _UNSENT_SIGNAL,
    _WORKER,
    _RAISED,
    _PERHAPS_CLEANED_UP,
    _GOT_NO_ANSWER,
    _SILENT,
    _VAGUE,
    _PASSED_ON,
    _CUT_OFF,
    _LEFT_ALONE,
    _STOPPED,
) = range(12)
_BY_NATURE = {
    "own": _RAISED,
    "lost_worker": _RAISED,
    "no_answer": _GOT_NO_ANSWER,
    "relayed": _PASSED_ON,
    "network": _CUT_OFF,
}
# An error that more ranks share than a node has follows from one that fewer have.
_MANY = 8


class Failure:
    def __init__(
        self, episode: Episode, deaths: list[Death], root: Death, hang: Hang | None = None
    ) -> None:
        self.hang = hang
        self.gaps: list[str] = []  # sentences on what was not read
        self.episode = episode
        self.log = episode.log
        self.deaths = deaths
        self.root = root
        accounts = [*root.clues, *episode.of_kind(*EXITS, "signalled")]
        accounts = [each for each in accounts if each.kind in EXITS or each.source in INNER]
        sources = [each.source for each in accounts if each.source not in ("Python", "shell")]
        self.launcher = next((each for each in sources if each in INNER), next(iter(sources), None))
        self.host = root.host or _only({each.host for each in episode.clues if each.host})
        self.spans_hosts = len({each.host for each in deaths if each.host}) > 1
        self.command = _command(episode, root)

    @property
    def stamp(self) -> Stamp | None:
        """When the launcher noticed, which is soon after the death."""
        stamps = (each.stamp for each in self.episode.of_kind("member", *EXITS, "stopped"))
        return self.root.stamp or next(filter(None, stamps), None)

    @property
    def suspects(self) -> list[int]:
        """The pids that the root may have had."""
        if self.root.pid and self.root.code and self.root.signal:  # a script's status, such as 137
            lines = [each for each in self.episode.of_kind("failed") if each.source == "shell"]
            return [self.root.pid, *(each.pid for each in lines if each.pid)]
        if self.root.pid:
            return [self.root.pid]
        members = [each.pid for each in self.episode.of_kind("member") if each.pid]
        return members if self.root.role == "rank" else []

    @property
    def pids(self) -> list[int]:
        """Of every process in the job that the log names, the root's first."""
        others = self.episode.of_kind(*EXITS, "stopped", "signalled", "member", "worker")
        launchers = [each.reporter for each in others]
        found = [*self.suspects, *launchers, *(each.pid for each in others)]
        return list(dict.fromkeys(filter(None, found)))

    @cached_property
    def program(self) -> str | None:
        stems = [each.facts["stem"] for each in self.episode.clues if "stem" in each.facts]
        if stems:
            return f"{stems[-1]}.py"
        scripts = [each for each in self.command if each.endswith(".py")]
        for traceback in reversed(self.episode.tracebacks):
            if traceback.reach == "top" and traceback.stack:
                scripts += [each.file for each in traceback.stack[-1:] if _is_a_script(each)]
        return scripts[0].rpartition("/")[2] if scripts else program_name(self.command)


def find_failure(log: Log) -> Failure | None:
    episode = Episode(with_chains(log))
    return failure_in(episode) if episode.endings else None


def failure_in(episode: Episode) -> Failure:
    deaths = gather(episode, inner=True)
    root = _first(episode, deaths)
    if not root or _standing(episode, root) >= _CUT_OFF:
        around = gather(episode, inner=False)
        if not root:
            deaths = around
        else:  # another node's launcher may itself have been killed
            deaths += [_as_launcher(each) for each in around if _was_a_launcher(each, root)]
        root = _first(episode, deaths)
    if not root:
        deaths = [root := Death().learn(episode.endings[-1])]
        last = [each for each in episode.tracebacks if each.reach != "aside"]
        if root.clues[0].source == "Python":  # only errors that point to one which is not here
            root.raised(next((each for each in last if nature_of(each) == "relayed"), last[-1]))
    _settle_nameless_exit(episode, deaths, root)
    hang = compare_timeouts(episode, deaths, root) if root.nature == "timeout" else None
    if hang and hang.kind in ("absent", "mismatch"):
        root = _rank_at_fault(deaths, hang.rank)
    return Failure(episode, deaths, root, hang)


def _rank_at_fault(deaths: list[Death], rank: int | None) -> Death:
    named = (each for each in deaths if each.rank == rank and not each.is_a_task)
    if not (death := next(named, None) if rank is not None else None):
        deaths.append(death := Death())
        death.rank = rank
    return death


def _first(episode: Episode, deaths: list[Death]) -> Death | None:
    def shape(death: Death) -> str:
        return re.sub(r"\d+", "", death.words or "")[:80]

    shared = Counter(map(shape, deaths))

    def order(death: Death) -> tuple[int, bool, bool, int]:
        standing = _standing(episode, death)
        is_named = (
            death.clue("failed", "blamed", "timeout") or death.traceback or death.fact("name")
        )
        is_common = standing == _RAISED and shared[shape(death)] > _MANY
        return standing, is_common, not is_named, death.position

    return min(deaths, key=order, default=None)


def _standing(episode: Episode, death: Death) -> int:
    nature, signal = death.nature, death.signal
    if death.role == "launcher" and (told := death.clue("signalled")):
        return _STOPPED if _had_failed_before(episode, told) else _STOPPED_FROM_OUTSIDE
    if death.role == "worker":
        return _WORKER
    if death.clue("memory"):
        return _UNSENT_SIGNAL
    is_partial = episode.log.repeats or episode.log.has_too_many
    if is_partial and not nature and _may_have_lost_its_lines(episode, death):
        return _STOPPED
    is_unsent = signal and not death.was_stopped and signal not in (SIGTERM, SIGABRT)
    if is_unsent and nature not in ("lost_peer", "timeout"):
        is_late = (episode.first_independent_error or death.position) < death.position
        return _PERHAPS_CLEANED_UP if death.is_cleaned_up or is_late else _UNSENT_SIGNAL
    if nature:
        return _BY_NATURE.get(nature, _LEFT_ALONE)
    if death.was_stopped:
        return _STOPPED
    if signal:
        noticed = death.clues[0].source == "torchrun" or signal != SIGTERM
        return _PERHAPS_CLEANED_UP if noticed else _VAGUE
    nameless = death.pid is None and death.rank is None and death.local_rank is None
    if nameless and death.code == 1 and episode.tracebacks:
        return _STOPPED  # only the status of one of those that raised
    if death.has_status:
        return _SILENT
    return _GOT_NO_ANSWER if death.fact("name") and death.clue("ended") else _VAGUE


def _had_failed_before(episode: Episode, signalled: Clue) -> bool:
    """A rank that raised may never exit, and the job then hangs until something stops it."""
    failures = [each.start for each in episode.of_kind(*EXITS, "timeout", "crashed")]
    failures += [
        each.end
        for each in episode.tracebacks
        if each.reach == "top" and each.is_labelled and not episode.progress_after(each.end)
        if each.exception.type != "KeyboardInterrupt" and nature_of(each) == "own"
    ]
    return min(failures, default=signalled.start) < signalled.start


def _may_have_lost_its_lines(episode: Episode, death: Death) -> bool:
    """Whether its traceback, its timeout or the launcher's signal may be among the repeats."""
    if death.signal in (SIGTERM, SIGKILL):
        return not death.clue("failed")
    was_silent = episode.speakers and death.rank is not None and death.rank not in episode.speakers
    return (
        death.code == 1 and not (was_silent and death.clue("blamed"))
    ) or death.signal == SIGABRT


def _was_a_launcher(death: Death, root: Death) -> bool:
    killed = death.clue("memory") or (death.signal == SIGKILL and not death.was_stopped)
    return bool(killed and death.host and death.host != root.host)


def _as_launcher(death: Death) -> Death:
    death.role, death.rank, death.traceback = "launcher", None, None
    return death


def _settle_nameless_exit(episode: Episode, deaths: list[Death], root: Death) -> None:
    """deepspeed, like torch until 1.8, gives a status without a rank and pids without a status."""
    verdicts = episode.of_kind("failed") or episode.of_kind("ended")
    nameless = [each for each in deaths if each.clue(*EXITS) and each.pid is None is each.rank]
    for each in nameless:
        if root.traceback and not root.clues and each.code == 1 and each.local_rank is None:
            deaths.remove(each)
            root.learn(each.clues[0])
    members = episode.of_kind("member")
    if len(verdicts) != 1 or not lists_every_member(episode) or root.role != "rank":
        return
    if root.rank is None and (root.signal or root.nature == "own"):
        left_alone = {each.rank for each in deaths if each.nature in ("lost_peer", "timeout")}
        rest = set(range(len(members))) - left_alone
        if len(rest) == 1 and len(left_alone) == len(members) - 1 > 0:
            root.rank = rest.pop()
    # It lists the pids in the order of their local ranks.
    if len(members) == 1 or (root.rank is not None and root.rank < len(members)):
        root.local_rank = root.rank if len(members) > 1 else 0
        root.pid = members[root.local_rank or 0].pid


def lists_every_member(episode: Episode) -> bool:
    """Whether no line of deepspeed's list of pids was cut off. Its command has the last rank."""
    members = episode.of_kind("member")
    commands = " ".join(each.facts.get("command", "") for each in episode.of_kind("failed"))
    last = re.search(r"--local_rank=(\d{1,7})", commands)
    return bool(members) and (not last or int(last[1]) + 1 == len(members))


def _command(episode: Episode, root: Death) -> list[str]:
    clues: list[Clue] = [*root.clues, *episode.of_kind(*EXITS)]
    text = next((each.facts["command"] for each in clues if "command" in each.facts), "")
    try:
        words = ast.literal_eval(text) if text.startswith("[") else shlex.split(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):  # cut or mangled
        return []
    shown = [printable(str(each)) for each in words if not str(each).startswith("--local_rank")]
    return mask_command(shown)


def _is_a_script(frame: Frame) -> bool:
    is_own = frame.file.endswith(".py") and "/lib/python" not in frame.file
    return is_own and frame.function in ("<module>", "main")


def _only(values: set[str]) -> str | None:
    return next(iter(values)) if len(values) == 1 else None


def short_name(failure: Failure, death: Death) -> str:
    if death.role == "launcher":
        told = death.clue("signalled")
        return told.source if told else msg("the launcher")
    owner: str | None = None
    if death.rank is not None and death.is_a_task:
        owner = msg("task {task}", task=death.rank)
    elif death.rank is not None:
        owner = msg("rank {rank}", rank=death.rank)
    elif death.local_rank is not None:
        owner = msg("local rank {rank}", rank=death.local_rank)
    if death.role == "worker":
        return msg("a data worker of {process}", process=owner) if owner else msg("a data worker")
    if owner or (owner := death.fact("name")):
        return owner
    if failure.launcher == "Ray":
        return msg("a Ray worker")
    if death.traceback and death.traceback.pid:
        return msg("a worker")
    if failure.launcher in (None, "subprocess"):
        return failure.program or msg("the job")
    return msg("a rank")


def title(failure: Failure, death: Death) -> str:
    name = short_name(failure, death)
    if name not in (failure.program, death.fact("name"), "torchrun", "deepspeed", "vLLM"):
        name = sentence(name)
    if not death.pid:
        return msg("{process} on {host}", process=name, host=death.host) if death.host else name
    if death.host and failure.spans_hosts:
        return msg("{name} (pid {pid} on {host})", name=name, pid=death.pid, host=death.host)
    return msg("{name} ({details})", name=name, details=name_pid(death.pid))


def how_it_ended(death: Death) -> str:
    signal = signal_name(death.signal) if death.signal else None
    if death.code is None:
        return msg("died of {signal}", signal=signal) if signal else msg("died")
    if signal:
        return msg(
            "exited with status {code}, which means {signal}", code=death.code, signal=signal
        )
    return msg("exited with status {code}", code=death.code)
