"""Whether an OOM kill in the guest brings a second one more often with rankwatch than without."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.harness import Result
from benchmarks.jobs import CHECKOUT, TORCH_PYTHON


def in_the_guest() -> Iterator[Result]:
    command = [str(TORCH_PYTHON), "-m", "support.second_kills"]
    printed = subprocess.check_output(command, cwd=CHECKOUT / "tests", text=True)
    totals: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for watcher, *counts in re.findall(r"^KILLS (\w+) (\d+) (\d+) (\d+)$", printed, re.M):
        totals[watcher] = [a + int(b) for a, b in zip(totals[watcher], counts, strict=True)]
    (kills, unwatched, _), (tries, careless, _) = totals.pop("none"), totals.pop("reader")
    yield Result(f"second kills in {kills}, with no watcher", unwatched, "")
    yield Result(f"second kills in {tries}, with a careless reader", careless, "")
    yield Result("  runs in which even that brought none", not careless, "", 0)
    kills, second, explained = map(sum, zip(*totals.values(), strict=True))
    yield Result(f"second kills in {kills}, with rankwatch", second, "", unwatched)
    for watcher, (of_it, second, _) in totals.items():
        yield Result(f"  in {of_it} with {watcher}", second, "")
    yield Result("  first kills that it did not explain", kills - explained, "")
