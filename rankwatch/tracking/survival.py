"""Tells, without probes, that a script caught the exception that it printed and went on."""

import re

from rankwatch.model.evidence import Member
from rankwatch.model.process import SECOND
from rankwatch.model.streams import Printout, Transcript, Writer

# For what was under way as it raised.
_SETTLING = SECOND // 2
_SIGNS_OF_LIFE = 3
# What a process, its loggers and its launcher print while it shuts down.
_FAREWELL = re.compile(
    r"\W*(wandb|COMET|neptune|ClearML|[WEI]\d{3,4} |\d{4}-\d\d-\d\d)|\s|.*(Warning|Exception)", re.I
)


def was_survived(
    printout: Printout, member: Member, writer: Writer, transcripts: list[Transcript]
) -> bool:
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
    if any(each.progress and after < each.progress.time <= end for each in transcripts):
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
