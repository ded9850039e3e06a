"""Time to mask real logs, and text that is made to be slow."""

import time
from collections.abc import Iterator

from benchmarks.harness import Result
from benchmarks.jobs import CHECKOUT
from rankwatch.model.masking import mask_text

OPENING = "AB1" * 8 + " "  # so that no search is spared
# Each is repeated, so that a pattern begins again and again and never ends.
HOSTILE = [
    *("a", "aB3", "Ab", " ", "key", "key=", "tokens=a:", "key=(", "key ", "--key ", "key\n"),
    *("keys=a1b2c3d4e5 ", "key" + " " * 200, "://a:", "://a:b/", "https://", "curl ", "mysql "),
    *("eyJ", "eyJ-", "sk-", "sk-a-", "hf_", "a1-", "bearer ", "cookie: a", "wandb login --a "),
    *(
        "PRIVATE KEY----- aB3d ",
        "aB3" * 9 + ".",
        "tokens=" + "AbcAt" * 8 + "1a1 ",
        "aBcD" * 16 + " ",
    ),
]


def masking() -> Iterator[Result]:
    logs = (CHECKOUT / "tests/logs").glob("*.log")
    lines = [line for log in logs for line in log.read_text().splitlines()]
    yield Result("masking, a line of a real log", 1e6 * _seconds(lines) / len(lines), "µs", 30)
    for size in (1 << 14, 1 << 18):
        slowest = max(_seconds([OPENING + piece * (size // len(piece))]) for piece in HOSTILE)
        what = f"masking, a character of the slowest text of {size >> 10} KiB"
        yield Result(what, 1e6 * slowest / size, "µs", 10)


def _seconds(texts: list[str]) -> float:
    times = []
    for _ in range(2):  # the first compiles the patterns
        start = time.process_time()
        for text in texts:
            mask_text(text)
        times.append(time.process_time() - start)
    return min(times)
