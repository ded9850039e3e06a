"""torchrun, with rankwatch's verdict added to its ChildFailedError. It takes the same arguments:

python elastic_launcher.py --standalone --nproc-per-node 8 train.py
"""

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
from torch.distributed.run import parse_args, run

import rankwatch

_WORDS = {True: "yes", False: "no", None: "not known"}


def verdict(error: ChildFailedError) -> str:
    # Any rank leads to the job. The one that torch blames has often only lost a peer.
    _, failure = error.get_first_failure()
    try:
        report = rankwatch.Client().why(failure.pid, wait=10)
    except rankwatch.RankwatchError as problem:  # it must never hide the job's own error
        return f"rankwatch has no verdict: {problem}"
    root = report.root_cause
    if not root:
        return "rankwatch saw no failure on this node."
    return "\n".join(
        [
            f"rankwatch ({root.cause}, {root.confidence}): {root.summary}",
            *(f"  Try: {each}" for each in root.advice),
            f"  A retry can help: {_WORDS[report.retry_can_help]}. {report.retry_reason}",
            f"  Avoid this node: {_WORDS[report.avoid_node]}. {report.avoid_node_reason}",
        ]
    )


def main() -> None:
    try:
        run(parse_args(None))
    except ChildFailedError as error:
        error.args = (f"{error}\n{verdict(error)}",)
        raise


if __name__ == "__main__":
    record(main)()
