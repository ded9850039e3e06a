"""Decides who wrote what in a job's shared streams, and whether a traceback there was survived.

A traceback goes to a process only on good grounds: its label, a stream that is that rank's alone,
or the kernel's count of the bytes that each process has written. Otherwise it stays the job's.
"""

import re
from collections import defaultdict
from signal import SIGABRT

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.last_moments import Output, Traceback
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.streams import Printout, Transcript, Writer

# For what was under way as it raised.
_SETTLING = SECOND // 2
_SIGNS_OF_LIFE = 3
# What a process, its loggers and its launcher print while it shuts down.
_FAREWELL = re.compile(
    r"\W*(wandb|COMET|neptune|ClearML|[WEI]\d{3,4} |\d{4}-\d\d-\d\d)|\s|.*(Warning|Exception)", re.I
)

MAX_LINES = 20
# Text is seen some time after it is written: mostly at once, later on a busy machine.
_USUAL_LAG = SECOND // 20
_LAG = SECOND // 2
_SHUTDOWN = 60 * SECOND
_LAUNCHER_CODE = re.compile(
    r"torch/distributed/(run|launch|launcher/api)\.py$|/(accelerate/commands|deepspeed/launcher)/"
)
# How well the bytes that a process wrote at the time fit a traceback.
_TOO_FEW, _UNKNOWN, _ENOUGH, _EXACT = range(4)


def was_survived(
    printout: Printout, member: Member, writer: Writer, transcripts: list[Transcript]
) -> bool:
    """Whether the script caught the exception that it printed, and went on."""
    traceback = printout.traceback
    # PyTorch labels only an exception that nothing has caught.
    if printout.rank is not None or not traceback.from_the_top or not member.seat:
        return False
    after = traceback.time + _SETTLING
    end = (member.exit and member.exit.time) or writer.totals[-1][0]
    script = traceback.frames[-1].file.rpartition("/")[2] if traceback.frames else None
    for stack in member.sampled_stacks:
        outermost = stack.frames[-1] if stack.is_main and stack.frames else None
        if outermost and stack.time > after and outermost.file.rpartition("/")[2] == script:
            return True
    if any(
        transcript.progress and after < transcript.progress.time <= end
        for transcript in transcripts
    ):
        return True
    moments = {
        line.time
        for transcript in transcripts
        if transcript.identity in (writer.stdout, writer.stderr)
        for line in transcript.lines
        if after < line.time <= end and line.rank is None and not _FAREWELL.match(line.text)
    }
    own_writes = len(set(writer.totals_around(after, end))) - 1
    return min(len(moments), own_writes) >= _SIGNS_OF_LIFE


def assign_output(job: JobEvidence, transcripts: list[Transcript], writers: list[Writer]) -> None:
    """Give each process the lines and the traceback that it wrote."""
    known = {writer.key: writer for writer in writers if writer.key in job.members}
    ranks = [rank for rank in job.current_ranks if rank.key in known]
    launcher = job.launcher_member
    for transcript in transcripts:
        _take_statuses(job, transcript)
    printed: dict[ProcessKey, list[Printout]] = defaultdict(list)
    stray = []
    for transcript in transcripts:
        for printout in _of_this_attempt(job, transcript):
            if _is_of_another_script(
                printout.traceback, [*job.current_ranks, *job.with_role("launcher")]
            ):
                continue
            authors = _authors(job, printout, transcript, ranks, known)
            for author in authors:
                printed[author.key].append(printout)
            if not authors and printout.rank is None and printout.traceback.from_the_top:
                stray.append(printout.traceback)
    # Nobody leaves twice, so one of them is another's.
    for key, its in printed.items():
        uncaught = [
            printout
            for printout in its
            if printout.traceback.from_the_top and printout.rank is None
        ]
        if (
            len(ranks) > 1
            and job.members[key].seat
            and len({printout.size for printout in uncaught}) > 1
        ):
            stray += [printout.traceback for printout in uncaught]
            its[:] = [printout for printout in its if printout not in uncaught]
    job.stray_tracebacks = sorted(stray, key=lambda traceback: traceback.time)[-8:]

    steps = [transcript.progress for transcript in transcripts if transcript.progress]
    if steps and ranks:
        ranks[0].progress = max(steps, key=lambda progress: progress.time)
    for member in [*ranks, *([launcher] if launcher and launcher.key in known else [])]:
        its = [
            printout
            for printout in printed[member.key]
            if not was_survived(printout, member, known[member.key], transcripts)
        ]
        _record(member, its, transcripts, known, ranks)


def _take_statuses(job: JobEvidence, transcript: Transcript) -> None:
    told = dict(transcript.told)
    for member in job.with_role("rank", "wrapper", "worker"):
        end = member.exit
        if end and end.time and end.status is None and member.process.ns_pid in told:
            end.status, end.is_hearsay = told[member.process.ns_pid], True


def _of_this_attempt(job: JobEvidence, transcript: Transcript) -> list[Printout]:
    starts = [job.node.start_of(rank.key) - job.node.clock_offset for rank in job.current_ranks]
    return [
        printout
        for printout in transcript.printouts
        if printout.traceback.time >= min(starts, default=0)
    ]


def _is_of_another_script(traceback: Traceback, members: list[Member]) -> bool:
    """Whether it is from a subprocess, or from an earlier step of a shell script."""
    if not traceback.from_the_top or not traceback.frames:
        return False
    outermost = traceback.frames[-1]
    scripts = set()
    for member in members:
        if member.seat or member.process.is_interpreter:
            script = next(
                (argument for argument in member.command[1:] if not argument.startswith("-")), ""
            )
            if member.seat and not script.endswith(".py"):
                return False
            scripts.add(script.rpartition("/")[2])
    return outermost.function == "<module>" and outermost.file.rpartition("/")[2] not in scripts


def _authors(
    job: JobEvidence,
    printout: Printout,
    transcript: Transcript,
    ranks: list[Member],
    writers: dict[ProcessKey, Writer],
) -> list[Member]:
    """Return who printed it: several only where as many have printed the same."""
    launcher, traceback = job.launcher_member, printout.traceback
    if printout.rank is not None and job.launcher:
        return [rank for rank in ranks if rank.seat and rank.seat.values.rank == printout.rank]
    if launcher and any(_LAUNCHER_CODE.search(frame.file) for frame in traceback.frames[-6:]):
        return [launcher]
    if launcher and launcher.process.is_interpreter and _runs_its_script(launcher, traceback, job):
        return [launcher]
    candidates = [rank for rank in ranks if writers[rank.key].stderr == transcript.identity]
    if len(candidates) == 1 and len(ranks) == len(job.current_ranks):
        return candidates
    # mpirun and tee pass on what ranks write into pipes.
    candidates = candidates or ranks
    fits = {rank.key: _fit(printout, rank, writers[rank.key]) for rank in candidates}
    likeliest = _likeliest([rank for rank in candidates if fits[rank.key] != _TOO_FEW], fits)
    alike = sum(
        (other.traceback.text, other.rank) == (traceback.text, None)
        for other in transcript.printouts
    )
    return likeliest if len(likeliest) <= alike else []


def _likeliest(ranks: list[Member], fits: dict[ProcessKey, int]) -> list[Member]:
    if exact := [rank for rank in ranks if fits[rank.key] == _EXACT]:
        return exact
    # One that wrote enough may just be chatty, and a launcher can stop one that has raised.
    raised = [rank for rank in ranks if rank.exit and rank.exit.code == 1]
    if raised and all(fits[rank.key] == _ENOUGH for rank in raised):
        return raised
    return [rank for rank in ranks if not rank.exit or rank.exit.code in (1, None)]


def _runs_its_script(launcher: Member, traceback: Traceback, job: JobEvidence) -> bool:
    """Whether it starts in the launcher's script, unless that is the ranks' too (Lightning)."""
    if not traceback.frames:
        return False
    script = traceback.frames[-1].file.rpartition("/")[2]

    def runs(member: Member) -> bool:
        return any(argument.rpartition("/")[2] == script for argument in member.command[:3])

    return runs(launcher) and not any(map(runs, job.with_role("rank")))


def _fit(printout: Printout, rank: Member, writer: Writer) -> int:
    seen, end = printout.traceback.time, rank.exit and rank.exit.time
    if end and not -_LAG <= end - seen <= _SHUTDOWN:
        return _TOO_FEW
    if writer.totals[-1][0] < min(seen, end or seen):
        return _UNKNOWN
    before = writer.totals_around(seen - _LAG, seen - 1)
    after = writer.totals_around(seen, seen + _LAG)[1:] or before[-1:]
    if any(later - earlier == printout.size for earlier in before[-3:] for later in after[:2]):
        return _EXACT
    return _ENOUGH if after[-1] - before[0] >= 0.8 * printout.size else _TOO_FEW


def _record(
    member: Member,
    printouts: list[Printout],
    transcripts: list[Transcript],
    writers: dict[ProcessKey, Writer],
    ranks: list[Member],
) -> None:
    writer, end = writers[member.key], member.exit and member.exit.time
    rank = member.seat.values.rank if member.seat else -1
    failed_by_itself = member.exit and (member.exit.code or member.exit.signal == SIGABRT)
    lines, is_shared, is_seen = [], False, False
    for transcript in transcripts:
        mine = transcript.identity in (writer.stdout, writer.stderr)
        alone = member.seat and not any(
            transcript.identity in (writers[rank.key].stdout, writers[rank.key].stderr)
            for rank in ranks
            if rank is not member
        )
        is_seen |= transcript.identity == writer.stderr
        for line in transcript.lines:
            if end and line.time > end + _USUAL_LAG:
                break
            if line.rank == rank or (mine and alone):
                lines.append(line)
            elif mine and line.rank is None and failed_by_itself and member.seat:
                lines.append(line)
                is_shared = True
    traceback = _fatal(printouts, member)
    earlier = member.output and member.output.traceback
    if (
        not traceback
        and earlier
        and any(earlier.time < transcript.since for transcript in transcripts)
    ):
        return  # its last words have been pushed out since
    if is_seen or lines or traceback:
        texts = [line.text for line in sorted(lines, key=lambda line: line.time)]
        member.output = Output(texts[-MAX_LINES:], traceback, is_shared=is_shared)


def _fatal(printouts: list[Printout], member: Member) -> Traceback | None:
    """Return the last traceback, as long as it may have ended the process."""
    end = member.exit
    if not end or not end.time:
        return None
    for printout in sorted(printouts, key=lambda printout: printout.traceback.time, reverse=True):
        traceback = printout.traceback
        went_on = printout.went_on_at is not None and printout.went_on_at <= end.time + _USUAL_LAG
        # A shell goes on after a step that was too short to be seen.
        can_go_on = not traceback.from_the_top or member.process.is_shell
        if traceback.time > end.time + _LAG or (went_on and can_go_on):
            continue
        # A child of multiprocessing prints the same, and its parent may well go on.
        ends_it = traceback.ends_the_process and end.code == 1 and end.time - traceback.time < _LAG
        return traceback.replace(time=min(traceback.time, end.time), ends_the_process=ends_it)
    return None
