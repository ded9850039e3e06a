"""Decides which process printed a traceback in a stream that several write to.

A traceback goes to a process only on good grounds: its label, a stream that is that rank's alone,
or the kernel's count of the bytes that each process has written. Otherwise it stays the job's.
"""

import re

from rankwatch.model.evidence import JobEvidence, Member
from rankwatch.model.last_moments import Traceback
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.streams import Printout, Transcript, Writer
from rankwatch.model.text import program_name, script_of

# Text is seen some time after it is written: mostly at once, later on a busy machine.
USUAL_LAG = SECOND // 20
LAG = SECOND // 2
_SHUTDOWN = 60 * SECOND
_LAUNCHER_CODE = re.compile(
    r"torch/distributed/(run|launch|launcher/api)\.py$|/(accelerate/commands|deepspeed/launcher)/"
)
# How well the bytes that a process wrote at the time fit a traceback.
_TOO_FEW, _UNKNOWN, _ENOUGH, _EXACT = range(4)


def programs_of(job: JobEvidence) -> list[Member]:
    """The ranks and what else their scripts run in Python, in the order of their start."""
    unique = {member.key: member for member in (*job.current_ranks, *job.programs)}
    return sorted(unique.values(), key=lambda member: (member.key.start, member.key.pid))


def ran_at(job: JobEvidence, member: Member, seen: int) -> bool:
    end = member.exit and member.exit.time
    return job.started_at(member) <= seen <= (end or seen) + 2 * USUAL_LAG


def author_by_script(
    job: JobEvidence, traceback: Traceback, members: list[Member]
) -> Member | None:
    """Return the program in whose script it starts, unless that is the script of several ranks."""
    members = [member for member in members if ran_at(job, member, traceback.time)]
    if traceback.ends_the_process and traceback.frames[-1:] and not traceback.from_the_top:
        children = filter(job.is_fork_or_spawned, members)
        raisers = (child for child in children if child.exit and child.exit.code == 1)
        is_a_childs = traceback.frames[-1].function == "_bootstrap"
        return min(raisers, key=lambda each: each.exit_time, default=None) if is_a_childs else None
    if not traceback.frames or not traceback.from_the_top:
        return None
    files = {frame.file.rpartition("/")[2] for frame in traceback.frames[-3:]}

    def fits(member: Member) -> bool:
        name = program_name(member.command) if script_of(member.command) else "<string>"
        modules = {f"{(name or '').rpartition('.')[2]}.py", "__main__.py"}
        is_named = name in files or ("-m" in member.command[:3] and bool(modules & files))
        return member.process.is_interpreter and is_named and not job.is_fork_or_spawned(member)

    fitting = [member for member in members if fits(member)]
    if traceback.type.endswith("CalledProcessError"):  # its own child has failed just before
        parents = {each.parent for each in job.members.values() if each.exit}
        fitting = [member for member in fitting if member.key in parents] or fitting
    if job.launcher and any(member.role == "rank" for member in fitting):
        return None
    # The next to end is the likeliest, as a child ends before the parent that waits for it.
    return min(
        fitting,
        key=lambda member: (not (member.exit and member.exit.status != 0), member.exit_time),
        default=None,
    )


def programs_in(job: JobEvidence, traceback: Traceback) -> tuple[list[Member], list[Member]]:
    """Return the programs that ran when it was printed, and those whose script it names."""
    running = [each for each in programs_of(job) if ran_at(job, each, traceback.time)]
    files = {frame.file.rpartition("/")[2] for frame in traceback.frames}
    return running, [each for each in running if program_name(each.command) in files]


def is_of_another_script(traceback: Traceback, members: list[Member | None]) -> bool:
    """Whether it is from a subprocess, or from an earlier step of a shell script."""
    if not traceback.from_the_top or not traceback.frames:
        return False
    outermost = traceback.frames[-1]
    scripts = set()
    for member in filter(None, members):
        if member.seat or member.process.is_interpreter:
            script = next(
                (argument for argument in member.command[1:] if not argument.startswith("-")), ""
            )
            if member.seat and not script.endswith(".py"):
                return False
            scripts.add(script.rpartition("/")[2])
    return outermost.function == "<module>" and outermost.file.rpartition("/")[2] not in scripts


def likely_authors(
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
    if not job.launcher and not traceback.from_the_top:
        _, named = programs_in(job, traceback)
        if author := min(named, key=lambda each: each.exit_time, default=None):
            return [author]
    candidates = [rank for rank in ranks if transcript.identity in writers[rank.key].streams[1:]]
    if len(candidates) == 1 and len(ranks) == len(job.current_ranks):
        return candidates
    # mpirun and tee pass on what ranks write into pipes.
    candidates = candidates or ranks
    fits = {rank.key: _fit(printout, rank, writers[rank.key]) for rank in candidates}
    for rank in candidates:  # nobody leaves twice
        if fits[rank.key] == _UNKNOWN and _has_left_before(printout, transcript, rank, writers):
            fits[rank.key] = _TOO_FEW
    likeliest = _likeliest([rank for rank in candidates if fits[rank.key] != _TOO_FEW], fits)
    alike = sum(
        (other.traceback.text, other.rank) == (traceback.text, None)
        for other in transcript.printouts
    )
    return likeliest if len(likeliest) <= alike else []


def _has_left_before(
    printout: Printout, transcript: Transcript, rank: Member, writers: dict[ProcessKey, Writer]
) -> bool:
    """Whether its count of bytes shows that it had printed another exception as its last work."""
    for other in transcript.printouts[: transcript.printouts.index(printout)][-1:]:
        steps = transcript.progress.times if transcript.progress else []
        is_last = bool(steps) and steps[-1] <= other.traceback.time
        is_raised_again = other.traceback.text in printout.traceback.text
        if is_last and not is_raised_again and _fit(other, rank, writers[rank.key]) >= _ENOUGH:
            return True
    return False


def _likeliest(ranks: list[Member], fits: dict[ProcessKey, int]) -> list[Member]:
    if exact := [rank for rank in ranks if fits[rank.key] == _EXACT]:
        return exact
    # One that wrote enough may just be chatty, and a launcher can stop one that has raised.
    left = [rank for rank in ranks if rank.exit and rank.exit.code]
    wrote = [rank for rank in ranks if fits[rank.key] == _ENOUGH]
    # Status 1 is also that of a rank that has lost the one that raised, and says nothing.
    is_plain = not wrote and all(rank.exit and rank.exit.code != 1 for rank in left)
    if left and (is_plain or all(fits[rank.key] == _ENOUGH for rank in left)):
        return left
    return [rank for rank in ranks if not rank.exit or rank.exit.status != 0]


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
    if end and not -LAG <= end - seen <= _SHUTDOWN:
        return _TOO_FEW
    if writer.totals[-1][0] < min(seen, end or seen):
        return _UNKNOWN
    before = writer.totals_around(seen - LAG, seen - 1)
    first_later = [total for time, total in writer.totals if time >= seen][:1]
    after = writer.totals_around(seen, seen + LAG)[1:] or first_later or before[-1:]
    if any(later - earlier == printout.size for earlier in before[-3:] for later in after[:2]):
        return _EXACT
    by_then = writer.totals_around(seen, seen + 3 * USUAL_LAG)[1:] or after[:1]
    if by_then[-1] - before[0] >= 0.8 * printout.size:
        return _ENOUGH
    # It was writing when it was last counted, and had been reaped before the next count.
    was_cut_short = end and writer.totals[-1][0] < min(end, seen + LAG) and after[-1] > before[-1]
    return _UNKNOWN if was_cut_short else _TOO_FEW
