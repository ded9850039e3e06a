"""One rank's end as a watcher records it and as a log shows it, both read from the same text."""

from rankwatch.model.evidence import JobEvidence, Member, Node, RankSlot, RankValues
from rankwatch.model.last_moments import Output
from rankwatch.model.process import SECOND, Process, ProcessExit, ProcessKey
from rankwatch.sources.python.tracebacks import Line, find_tracebacks

FAILURE = 100 * SECOND
RANK = ProcessKey(4242, 1)


def traceback_text(*errors, stack=()):
    """As Python prints a chain of exceptions. `stack` has files, the innermost first."""
    frames = [("/job/train.py", "<module>"), *((file, "call") for file in reversed(stack))]
    start = "Traceback (most recent call last):\n" + "".join(
        f'  File "{file}", line 7, in {function}\n    step()\n' for file, function in frames
    )
    joint = "\nDuring handling of the above exception, another exception occurred:\n\n"
    return joint.join(f"{start}{error}\n" for error in errors)


def job_that_ended(output, status, tier="libbpf", world_size=2):
    """Rank 0 is the only one on this node. `status` is as waitpid gives it."""
    lines = output.splitlines()
    printed = find_tracebacks([Line(text, FAILURE, "over") for text in lines])
    rank = Member(
        Process(RANK, 1000, "python", "python"),
        "rank",
        RankSlot(RankValues("generic", 0, world_size), 0, RANK),
        ["python", "train.py"],
        output=Output(lines, printed[-1].traceback if printed else None),
        exit=ProcessExit(FAILURE + SECOND // 10, int(status)),
    )
    node = Node("gpu1", "boot", tier, ProcessKey(1, 1), 1, 0, 0)
    return JobEvidence("0123456789ab", node, 1000, "generic", 0, {RANK: rank}, ended=True)


def job_that_raised(error, **options):
    return job_that_ended(traceback_text(error), 1 << 8, **options)
