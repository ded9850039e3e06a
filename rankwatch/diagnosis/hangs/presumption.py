"""Which ranks wait in a collective, where no probe shows it and their stacks do not name one."""

import re

from rankwatch.diagnosis.hangs.positions import Position
from rankwatch.model.heartbeats import Silence

# The locks and queues of Python itself.
_OWN_WAIT = re.compile(r"/(threading|queue)\.py$|/(concurrent/futures|multiprocessing|asyncio)/")


def presume_waiters(positions: list[Position], silence: Silence) -> None:
    """As in `work.wait()` or `loss.item()`. Only if some other rank is plainly elsewhere."""
    present = [each for each in positions if not each.has_left and not each.is_stopped]
    for each in present:
        each.waits |= each.in_backward and _sleeps_natively(each)
    if any(each.waits for each in positions):
        return
    someone_sleeps = any(each.view.still for each in positions)
    presumed = [
        each
        for each in present
        if "torch" in each.case.job.frameworks
        and (_sleeps_natively(each) or (someone_sleeps and _waits_for_its_gpu(each, silence)))
    ]
    for each in presumed if len(presumed) < len(positions) else ():
        each.waits = True


def _sleeps_natively(position: Position) -> bool:
    view, wait = position.view, position.wait
    in_python = any(_OWN_WAIT.search(each.file) for each in position.stack[:1])
    return bool(view.still and not view.busy and wait and wait.kind == "lock" and not in_python)


def _waits_for_its_gpu(position: Position, silence: Silence) -> bool:
    is_silent = (position.case.job.written_at or 0) <= silence.until - silence.patience // 2
    has_gpu = bool(position.case.member.gpu_sample)
    return position.view.unmoved and not position.view.still and has_gpu and is_silent
