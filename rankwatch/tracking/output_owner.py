"""Gives each process its part of a job's shared streams: lines, steps and tracebacks."""

import re
from collections import defaultdict
from itertools import takewhile
from signal import SIGABRT

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.last_moments import (
    MAX_ERROR_LINES,
    STEPS_TO_SURVIVE,
    Output,
    Progress,
    Traceback,
    first_and_latest,
)
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.report import Frame
from rankwatch.model.streams import Printout, StreamLine, Transcript, Writer
from rankwatch.tracking.authors import (
    LAG,
    USUAL_LAG,
    author_by_script,
    is_of_another_script,
    likely_authors,
    programs_in,
    programs_of,
    ran_at,
)

# For what was under way as it raised.
_SETTLING = SECOND // 2
_SIGNS_OF_LIFE = 3
# What a process, its loggers and its launcher print while it shuts down.
_FAREWELL = re.compile(
    r"\W*(wandb|COMET|neptune|ClearML|[WEI]\d{3,4} |\d{4}-\d\d-\d\d)|\s|.*(Warning|Exception)", re.I
)

MAX_LINES = 20
# What follows this, around a process's exit, is said about it and not by it.
_OBITUARY = re.compile(
    r"torch/distributed/elastic|^make.{0,8}: \*\*\*|^\S+: line \d+: +\d+ |^(Killed|Terminated)$"
)


def was_survived(
    printout: Printout, member: Member, writer: Writer, transcripts: list[Transcript]
) -> bool:
    """Whether the script caught the exception that it printed, and went on."""
    traceback = printout.traceback
    # PyTorch labels only an exception that nothing has caught.
    if printout.rank is not None or not member.seat:
        return False
    end = (member.exit and member.exit.time) or writer.totals[-1][0]
    steps = [transcript.progress.times for transcript in transcripts if transcript.progress]
    if any(sum(traceback.time < seen <= end for seen in its) >= STEPS_TO_SURVIVE for its in steps):
        return True
    if not traceback.from_the_top:
        return False
    after = traceback.time + _SETTLING
    script = _outermost(traceback.frames)
    for stack in member.sampled_stacks:
        # An exit handler can be in the script's file too, but is not called from its top level.
        if script and stack.is_main and stack.time > after and _outermost(stack.frames) == script:
            return True
    if any(
        transcript.progress and after < transcript.progress.time <= end
        for transcript in transcripts
    ):
        return True
    moments = {
        line.time
        for transcript in transcripts
        if transcript.identity in writer.streams
        for line in transcript.lines
        if after < line.time <= end and line.rank is None and not _FAREWELL.match(line.text)
    }
    own_writes = len(set(writer.totals_around(after, end))) - 1
    return min(len(moments), own_writes) >= _SIGNS_OF_LIFE


def _outermost(frames: list[Frame]) -> tuple[str, str] | None:
    return (frames[-1].file.rpartition("/")[2], frames[-1].function) if frames else None


def assign_progress(job: JobEvidence, progress: Progress, writers: list[Writer]) -> None:
    """Give the latest step to the first rank or, in a script, to the programs that printed it."""
    programs = programs_of(job)
    if job.launcher or len(programs) <= 1:
        for rank in (job.living_ranks or job.current_ranks)[:1]:
            rank.progress = progress
        return
    counters = {writer.key: writer for writer in writers}

    def wrote(member: Member, moments: list[int]) -> bool:
        writer = counters.get(member.key)
        totals = [writer.totals_around(at, at + USUAL_LAG) for at in moments] if writer else [[]]
        return all(len(set(each)) > 1 for each in totals)

    moments = progress.times[-2:] or [progress.time]
    present = [member for member in programs if all(ran_at(job, member, at) for at in moments)]
    for member in [member for member in present if wrote(member, moments)] or present[-1:]:
        member.progress = progress
    # One that has ended had printed some of the earlier ones.
    for member in programs:
        if member.alive or member.progress:
            continue
        own = [
            (at, number)
            for at, number in zip(progress.times, progress.numbers, strict=False)
            if job.started_at(member) + USUAL_LAG <= at <= member.exit_time and wrote(member, [at])
        ]
        if len(own) > 1:
            times, numbers = [at for at, _ in own], [number for _, number in own]
            member.progress = Progress(times[-1], numbers[-1], None, times, numbers)


def assign_output(job: JobEvidence, transcripts: list[Transcript], writers: list[Writer]) -> None:
    """Give each process the lines and the traceback that it wrote."""
    known = {writer.key: writer for writer in writers if writer.key in job.members}
    for rank in job.current_ranks:
        if rank.exit and rank.key not in known and rank.parent in known:
            known[rank.key] = _like(known[rank.parent], rank)
    ranks = [rank for rank in job.current_ranks if rank.key in known]
    launcher = job.launcher_member
    for transcript in transcripts:
        _take_statuses(job, transcript)
    others = _other_authors(job, known)
    printed: dict[ProcessKey, list[Printout]] = defaultdict(list)
    stray = []
    for transcript in transcripts:
        # A line that only names an exception may be a logged one, and says nothing of the others.
        whole = [printout for printout in transcript.printouts if printout.traceback.frames]
        for printout in _of_this_attempt(job, transcript):
            if author := author_by_script(job, printout.traceback, [*others, *ranks]):
                authors = [author]
            elif is_of_another_script(printout.traceback, [*job.current_ranks, launcher]):
                authors = []
            else:
                among = (
                    transcript.replace(printouts=whole) if printout.traceback.frames else transcript
                )
                authors = likely_authors(job, printout, among, ranks, known)
                may_be_uncaught = printout in whole and printout.traceback.from_the_top is not False
                if not authors and printout.rank is None and may_be_uncaught:
                    stray.append(printout.traceback)
            for author in authors:
                printed[author.key].append(printout)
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
        assign_progress(job, max(steps, key=lambda progress: progress.time), writers)
    for member in [*ranks, *others, *([launcher] if launcher and launcher.key in known else [])]:
        its = [
            printout
            for printout in printed[member.key]
            if not was_survived(printout, member, known[member.key], transcripts)
        ]
        _record(job, member, its, transcripts, known, ranks)
    _record_other_tracebacks(job, transcripts, printed, ranks)


def _other_authors(job: JobEvidence, writers: dict[ProcessKey, Writer]) -> list[Member]:
    """Return the programs besides the ranks, and the failed workers. Adds those to `writers`."""
    others = [member for member in programs_of(job) if member.role != "rank"]
    listed = {member.key for member in others}
    others += [
        worker
        for worker in job.with_role("worker", "wrapper")
        if worker.exit and worker.exit.status and worker.key not in listed
    ]
    for member in others:
        above = [writers[each.key] for each in job.ancestors_of(member) if each.key in writers]
        for writer in above[:1] or list(writers.values())[:1]:
            writers.setdefault(member.key, _like(writer, member))
    return [member for member in others if member.key in writers]


def _like(parent: Writer, child: Member) -> Writer:
    """One that ended before it was followed most likely wrote where its parent does."""
    return parent._replace(key=child.key, totals=[(0, 0)])


def _record_other_tracebacks(
    job: JobEvidence,
    transcripts: list[Transcript],
    printed: dict[ProcessKey, list[Printout]],
    ranks: list[Member],
) -> None:
    """Keep those that ended nobody: with their author, or else as the job's."""
    outputs = {key: member.output for key, member in job.members.items() if member.output}
    fatal = {output.traceback.text for output in outputs.values() if output.traceback}
    authors = {id(printout): key for key, its in printed.items() for printout in its}
    others: dict[ProcessKey | None, list[Traceback]] = defaultdict(list)
    for transcript in transcripts:
        for printout in (*transcript.printouts, *transcript.thread_printouts):
            traceback, author = printout.traceback, authors.get(id(printout))
            if traceback.thread:
                running, named = programs_in(job, traceback)
                named = named or running
                author = named[-1].key if named and (len(ranks) == 1 or len(named) == 1) else None
            if traceback.frames and traceback.text not in fatal:
                others[author if author in outputs else None].append(traceback)
    for key, tracebacks in others.items():
        kept = first_and_latest(sorted(tracebacks, key=lambda traceback: traceback.time))
        if key:
            outputs[key].other_tracebacks = kept
        else:
            job.other_tracebacks = kept


def _take_statuses(job: JobEvidence, transcript: Transcript) -> None:
    told = dict(transcript.told)
    for member in job.with_role("rank", "wrapper", "worker"):
        end = member.exit
        if end and end.time and end.status is None and member.process.ns_pid in told:
            end.status, end.is_hearsay = told[member.process.ns_pid], True


def _of_this_attempt(job: JobEvidence, transcript: Transcript) -> list[Printout]:
    starts = [job.started_at(member) for member in programs_of(job)]
    return [
        printout
        for printout in transcript.printouts
        if printout.traceback.time >= min(starts, default=0)
    ]


def _record(
    job: JobEvidence,
    member: Member,
    printouts: list[Printout],
    transcripts: list[Transcript],
    writers: dict[ProcessKey, Writer],
    ranks: list[Member],
) -> None:
    writer = writers[member.key]
    rank = member.seat.values.rank if member.seat and member.role == "rank" else -1
    failed_by_itself = member.exit and (member.exit.code or member.exit.signal == SIGABRT)
    # Where it writes into a pipe, something like tee passes that on to a stream that is read.
    is_relayed = not any(each.identity in writer.streams[:2] for each in transcripts)
    lines: list[StreamLine] = []
    errors: list[StreamLine] = []
    is_shared = is_seen = False
    start = _own_output_start(job, member)
    for transcript in transcripts:
        mine = transcript.identity in writer.streams or is_relayed
        alone = rank >= 0 and not any(
            is_relayed or transcript.identity in writers[other.key].streams
            for other in ranks
            if other is not member
        )
        is_seen |= transcript.identity == writer.stderr
        shares = bool(mine and not alone and failed_by_itself and member.seat)
        labels = {rank, *([None] if shares else [])}
        alarming = transcript.shared_error_lines if shares else transcript.error_lines
        for kept, source in ((lines, transcript.lines), (errors, alarming)):
            its = [line for line in source if (mine and alone) or line.rank in labels]
            kept += _between(start, member.exit_time, its)
        is_shared |= shares and any(line.rank is None for line in lines)
    traceback = _fatal(printouts, member)
    earlier = member.output and member.output.traceback
    if (
        not traceback
        and earlier
        and any(earlier.time < transcript.since for transcript in transcripts)
    ):
        return  # its last words have been pushed out since
    if is_seen or lines or traceback:
        lines.sort(key=lambda line: line.time)
        errors.sort(key=lambda line: line.time)
        member.output = Output(
            [line.text for line in lines[-MAX_LINES:]],
            traceback,
            is_shared=is_shared,
            error_lines=[line.text for line in errors[-MAX_ERROR_LINES:]],
            written_at=lines[-1].time if lines else None,
        )


def _own_output_start(job: JobEvidence, member: Member) -> int:
    """Return its start or, since earlier lines are theirs, the end of the programs that it ran."""
    start = job.started_at(member)
    for program in programs_of(job) if not member.progress else ():
        if program.exit_time <= member.exit_time and job.descends(program, member):
            start = max(start, program.exit_time + USUAL_LAG * member.process.is_interpreter)
    return start


def _between(start: int, end: int, lines: list[StreamLine]) -> list[StreamLine]:
    """Return the lines from `start` until an exit at `end`, which are seen a little later."""
    return list(
        takewhile(
            lambda line: (
                line.time < end - LAG
                or (line.time <= end + LAG // 2 and not _OBITUARY.search(line.text))
            ),
            (line for line in lines if line.time >= start),
        )
    )


def _fatal(printouts: list[Printout], member: Member) -> Traceback | None:
    """Return the last traceback, as long as it may have ended the process."""
    end = member.exit
    if not end:  # PyTorch labels only an exception that nothing has caught
        uncaught = (each.traceback for each in printouts if each.rank is not None)
        return next((each.replace(script="over") for each in uncaught if each.from_the_top), None)
    if not end.time:
        return None
    makes_steps = member.progress and len(member.progress.times) > 1
    # One without frames counts where there is nothing better.
    for printout in sorted(
        printouts, key=lambda each: (bool(each.traceback.frames), each.traceback.time), reverse=True
    ):
        traceback = printout.traceback
        went_on = printout.went_on_at is not None and printout.went_on_at <= end.time + USUAL_LAG
        # A shell goes on after a step that was too short to be seen.
        can_go_on = member.process.is_shell or not (traceback.from_the_top or makes_steps)
        if traceback.time > end.time + LAG or (went_on and can_go_on):
            continue
        # A child of multiprocessing prints the same, and its parent may well go on.
        ends_it = traceback.ends_the_process and end.code == 1 and end.time - traceback.time < LAG
        return traceback.replace(time=min(traceback.time, end.time), ends_the_process=ends_it)
    return None
