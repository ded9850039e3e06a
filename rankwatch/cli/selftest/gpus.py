"""Finds idle GPUs and a PyTorch that can use them, or refuses in one line."""

import contextlib
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Callable

from rankwatch.model.errors import BadRequest
from rankwatch.model.events import GpusSampled, GpusUnreadable
from rankwatch.model.gpus import Gpu
from rankwatch.model.messages import join, msg
from rankwatch.model.text import size
from rankwatch.sources.gpu.driver import NO_DRIVER, may_have_driver
from rankwatch.sources.gpu.messages import parse_helper_line
from rankwatch.sources.helper import helper_command

_NVML_DEADLINE = 30.0
_IMPORT_DEADLINE = 90.0
# A container is not shown others' processes, only what they use. The driver's own memory counts.
_IDLE_BYTES, _IDLE_PERCENT = 1536 << 20, 10
# A GPU looks busy for a moment after the driver has started, and after a process has ended.
_SAMPLES, _INTERVAL = 8, 0.25
_ASK_TORCH = """
try:
    import torch
except Exception as error:
    print(f"no import: {error!s:.200}".replace("\\n", " "))
else:
    if not torch.version.cuda:
        print("no CUDA")
    else:
        print("ready" if torch.cuda.is_available() else "no GPU")
"""


class _NoAnswer(Exception):
    """NVML cannot be asked."""


def idle_gpus() -> list[Gpu]:
    """Returns those that CUDA_VISIBLE_DEVICES allows and nobody uses; at least one."""

    def is_enough(gpus: list[Gpu]) -> bool:
        visible = _visible(gpus)
        return not visible or not all(map(_why_not_idle, visible))

    try:
        gpus = _visible(_ask_nvml(is_enough))
    except _NoAnswer as error:
        raise BadRequest(msg("--gpu needs a GPU: {reason}", reason=error)) from None
    if not gpus:
        raise BadRequest(
            msg("--gpu needs a GPU, and CUDA_VISIBLE_DEVICES names none that NVML lists")
        )
    if idle := [gpu for gpu in gpus if not _why_not_idle(gpu)]:
        return idle
    raise BadRequest(msg("--gpu needs an idle GPU: {reasons}", reasons=_reasons(gpus)))


def why_not_still_idle(chosen: list[Gpu]) -> str:
    """Asks NVML again, since a job may have started meanwhile. Empty if all are idle."""

    def reasons(gpus: list[Gpu]) -> str:
        now = {gpu.uuid: gpu for gpu in gpus}
        return _reasons([now.get(gpu.uuid) or gpu.replace(lost=True) for gpu in chosen])

    try:
        return reasons(_ask_nvml(lambda gpus: not reasons(gpus)))
    except _NoAnswer as error:
        return str(error)


def only_these(gpus: list[Gpu]) -> dict[str, str]:
    """Returns the variable that keeps CUDA to them. By UUID, since its numbers may differ."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(str(gpu.uuid) for gpu in gpus)}


def cuda_python(chosen: str | None, gpus: list[Gpu]) -> str:
    """Returns the chosen interpreter, or else the first whose PyTorch can use the GPUs."""
    names = [chosen] if chosen else ["python", "python3", sys.executable]
    found = map(os.path.abspath, filter(None, map(shutil.which, names)))
    # A virtual environment links to its base, so the folder tells them apart.
    distinct = {(os.path.dirname(path), os.path.realpath(path)): path for path in found}
    problems, end = [], time.monotonic() + _IMPORT_DEADLINE
    for python in distinct.values():
        if not (problem := _torch_problem(python, gpus, end)):
            return python
        problems.append(problem)
    problem = join(problems, msg("; ")) or msg("{path} is not a program", path=chosen)
    raise BadRequest(
        msg("--gpu needs PyTorch with CUDA (see --python): {problem}", problem=problem)
    )


def _torch_problem(python: str, gpus: list[Gpu], end: float) -> str | None:
    try:
        asked = subprocess.run(
            [python, "-c", _ASK_TORCH],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            env=os.environ | only_these(gpus),
            timeout=end - time.monotonic(),
        )
    except subprocess.TimeoutExpired:
        return msg(
            "{python} had not imported PyTorch after {seconds} s",
            python=python,
            seconds=f"{_IMPORT_DEADLINE:g}",
        )
    except OSError as error:
        return msg("{python} cannot be run ({reason})", python=python, reason=error.strerror)
    lines = asked.stdout.decode(errors="replace").splitlines()
    if not lines:
        return msg(
            "{python} does not answer as Python does (status {status})",
            python=python,
            status=asked.returncode,
        )
    answer, _, reason = lines[-1].partition(": ")
    return {
        "ready": None,
        "no import": msg("{python} cannot import PyTorch ({reason})", python=python, reason=reason),
        "no CUDA": msg("{python} has no CUDA build of PyTorch", python=python),
        "no GPU": msg("{python} has a PyTorch that finds no GPU", python=python),
    }.get(answer, f"{python} {lines[-1]}")


def _ask_nvml(is_enough: Callable[[list[Gpu]], bool]) -> list[Gpu]:
    """Returns the first sample that is enough, or else the last of a few."""
    if not may_have_driver():
        raise _NoAnswer(NO_DRIVER)
    helper = subprocess.Popen(
        helper_command("rankwatch.sources.gpu.nvml", _INTERVAL),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
    )
    assert helper.stdout
    end, samples = time.monotonic() + _NVML_DEADLINE, 0
    try:
        while select.select([helper.stdout], [], [], max(end - time.monotonic(), 0))[0]:
            if not (line := helper.stdout.readline()):
                raise _NoAnswer(msg("NVML's helper crashed"))
            event = parse_helper_line(line)
            if isinstance(event, GpusUnreadable):
                raise _NoAnswer(event.reason)
            if isinstance(event, GpusSampled):
                samples += 1
                if samples == _SAMPLES or is_enough(event.sample.gpus):
                    return event.sample.gpus
        raise _NoAnswer(msg("NVML has not answered for {seconds} s", seconds=f"{_NVML_DEADLINE:g}"))
    finally:
        helper.stdout.close()
        helper.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # if it is stuck in the driver
            helper.wait(1)


def _visible(gpus: list[Gpu]) -> list[Gpu]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: up to the first entry that names no one GPU."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    visible: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        named = [
            gpu
            for gpu in gpus
            if entry == str(gpu.index) or (entry and (gpu.uuid or "").startswith(entry))
        ]
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _reasons(gpus: list[Gpu]) -> str:
    return join(filter(None, map(_why_not_idle, gpus)), msg("; "))


def _why_not_idle(gpu: Gpu) -> str | None:
    if gpu.lost or not gpu.uuid:
        return msg("GPU {gpu} does not answer", gpu=gpu.index)
    if gpu.others:
        return msg("GPU {gpu} is in use by pid {pid}", gpu=gpu.index, pid=gpu.others[0].pid)
    if gpu.used and gpu.used > _IDLE_BYTES:
        return msg("GPU {gpu} is in use ({size} of its memory)", gpu=gpu.index, size=size(gpu.used))
    if gpu.utilization and gpu.utilization > _IDLE_PERCENT:
        return msg("GPU {gpu} is in use ({share} busy)", gpu=gpu.index, share=f"{gpu.utilization}%")
    return None
