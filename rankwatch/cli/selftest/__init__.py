"""`rankwatch selftest`: makes real failures happen on this machine, and checks the answers."""

import os
import signal
import sys
import tempfile
import time
from argparse import Namespace

from rankwatch.cli import bundle
from rankwatch.cli.output import as_json, paint_for, show
from rankwatch.cli.selftest.checks import BASIC, ON_GPU, Check, judge
from rankwatch.cli.selftest.gpus import cuda_python, idle_gpus, why_not_still_idle
from rankwatch.cli.selftest.trial import Trial
from rankwatch.model.errors import BadRequest
from rankwatch.model.gpus import Gpu
from rankwatch.model.messages import msg
from rankwatch.model.selftest import NOT_MADE, PASSED, SKIPPED, CheckResult, Selftest
from rankwatch.model.tiers import WITH_PROBES
from rankwatch.render.language import translate
from rankwatch.render.selftest import HEADER, render_check, render_totals

# For all checks together. It leaves time for a last question to NVML, or a last clean-up.
DEADLINE = 265.0
_WHEN_SLOW = 10


def main(arguments: Namespace) -> int:
    if arguments.python and not arguments.gpu:
        raise BadRequest(msg("--python is only for --gpu"))
    patience = _WHEN_SLOW if arguments.slow else 1
    end = time.monotonic() + patience * DEADLINE
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # to clean up
    gpus = idle_gpus()[:2] if arguments.gpu else []
    python = cuda_python(arguments.python, gpus) if gpus else sys.executable
    folder = _make_folder(arguments.output)
    table, paint = None if arguments.json else sys.stdout, paint_for(sys.stdout)

    show(paint(translate(HEADER), "strong"), table)
    results: list[CheckResult] = []
    tier = None
    for check in BASIC + ON_GPU if gpus else BASIC:
        if check.needs_probes and tier not in WITH_PROBES:
            result = CheckResult(check.name, SKIPPED, note=msg("Only eBPF can see this."))
        elif time.monotonic() >= end:
            note = msg("The earlier checks took all the time.")
            advice = msg("Run it again when the machine is less busy, or with --slow.")
            result = CheckResult(check.name, NOT_MADE, note=note, advice=advice)
        elif check.on_gpu and (taken := why_not_still_idle(gpus)):
            advice = msg("Run it again when `nvidia-smi` shows an idle GPU.")
            result = CheckResult(
                check.name, NOT_MADE, note=msg("{reason}.", reason=taken), advice=advice
            )
        else:
            result, seen_by = _try(check, python, gpus, folder, patience, end)
            tier = seen_by or tier
        results.append(result)
        show(render_check(result, paint), table)

    passed = all(result.outcome in (PASSED, SKIPPED) for result in results)
    names = [f"GPU {gpu.index} ({gpu.name})" for gpu in gpus]
    selftest = Selftest(passed, tier, names, folder, results)
    show(as_json(selftest) if arguments.json else render_totals(selftest, paint), sys.stdout)
    return 0 if passed else 1


def _try(
    check: Check, python: str, gpus: list[Gpu], folder: str, patience: int, end: float
) -> tuple[CheckResult, str | None]:
    """Runs a check and saves its files. Returns its result, and the tier that watched."""
    began, path = time.monotonic(), os.path.join(folder, check.name)
    try:
        with tempfile.TemporaryDirectory(prefix="rankwatch-check-") as private:
            trial = Trial(check, private, min(began + patience * check.deadline, end))
            seen = trial.play(python, gpus, f"{path}.log")
    except OSError as error:
        raise BadRequest(
            msg("cannot run the check {name}: {reason}", name=check.name, reason=error)
        ) from None
    result = judge(check, seen)
    result.seconds = round(time.monotonic() - began, 1)
    if seen.bundle:
        result.bundle = f"{path}.json.gz"
        bundle.write(bundle.encode(seen.bundle), result.bundle)
    return result, seen.report.tier if seen.report else None


def _make_folder(path: str | None) -> str:
    try:
        if not path:
            return tempfile.mkdtemp(prefix="rankwatch-selftest-")
        os.makedirs(path, 0o700, exist_ok=True)
        if os.listdir(path):  # an earlier run's bundle would pass for this one's
            raise BadRequest(
                msg("--output needs a new or empty folder, and {path} has files", path=path)
            )
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        where = path or msg("a temporary folder")
        reason = msg("it is not a folder") if isinstance(error, FileExistsError) else error.strerror
        raise BadRequest(
            msg("cannot write to {folder}: {reason}", folder=where, reason=reason)
        ) from None
    return os.path.abspath(path)
