"""How often the answer is right on composed jobs, whose truth is known."""

import re
import subprocess
from collections.abc import Iterator

from benchmarks.harness import Result
from benchmarks.jobs import CHECKOUT, TORCH_PYTHON

COUNT = 500
BUDGETS = {"root": 2, "unprivileged": 5}


def accuracy() -> Iterator[Result]:
    for tier, budget in BUDGETS.items():
        command = [str(TORCH_PYTHON), "-m", "support.compositions"]
        command += ["--tier", tier, "--count", str(COUNT)]
        played = subprocess.run(command, cwd=CHECKOUT / "tests", stdout=subprocess.PIPE, text=True)
        print(played.stdout, end="")
        last_line = played.stdout.partition("TOTAL")[2]
        totals = {grade: int(count) for grade, count in re.findall(r"(\w+)=(\d+)", last_line)}
        missed = 100 * (COUNT - totals["right"]) / COUNT
        yield Result(f"composed jobs not answered right, {tier}", missed, "%", budget)
        yield Result("  false alarms", totals["false_alarm"], "", 0)
        yield Result("  wrong and marked observed", totals["wrong_observed"], "", 0)
