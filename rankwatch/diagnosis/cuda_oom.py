"""Reads the figures in PyTorch's message on a lack of GPU memory."""

import re

from rankwatch.model.messages import listed, msg
from rankwatch.model.text import size

_SIZE = r"(\d[\d.]{0,12} (?:[KMGT]iB|bytes))"
_FIGURES = {
    "requested": rf"Tried to allocate {_SIZE}",
    "free": rf"{_SIZE} (?:is )?free",
    "total": rf"total capac\w+ of {_SIZE}|{_SIZE} total capacity",
    "allocated": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
    "unused": rf"{_SIZE} is reserved by PyTorch but unallocated",
    "reserved": rf"{_SIZE} reserved in total",
}
_SCALES = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
# Less than this is a few contexts, and no reason to run out of memory.
_TELLING_SHARE = 0.2


def figures_in(message: str) -> tuple[str, str]:
    """Return the GPU's name, and the figures as a list."""
    found = {name: _figure(message, name) for name in _FIGURES}
    shown = {
        "requested": msg("{size} requested", size=found["requested"]),
        "free": msg("{size} free", size=found["free"]),
        "total": msg("{size} in total", size=found["total"]),
        "allocated": msg("{size} allocated", size=found["allocated"]),
        "unused": msg("{size} reserved but unused", size=found["unused"]),
        "reserved": msg("{size} reserved", size=found["reserved"]),
    }
    gpu = re.search(r"GPU (\d+)", message)
    return gpu[0] if gpu else msg("its GPU"), listed(shown[name] for name in found if found[name])


def others_on_the_gpu(message: str) -> tuple[str, str] | None:
    """Return who else held much of the GPU by that message, and what to do about it."""
    total, free = _bytes(_figure(message, "total")), _bytes(_figure(message, "free"))
    own = _bytes(_figure(message, "reserved")) or sum(
        _bytes(_figure(message, name)) for name in ("allocated", "unused")
    )
    named = re.findall(rf"Process (\d+) has {_SIZE} memory in use", message)
    holders = sorted((_bytes(held), pid) for pid, held in named)
    if whole := re.search(rf"this process has {_SIZE}", message):
        own = max(own, _bytes(whole[1]))
    elif holders:  # in a container, PyTorch does not recognise its own pid among them
        itself = min(holders, key=lambda holder: (holder[0] < own, abs(holder[0] - own)))
        holders.remove(itself)
        own = itself[0]
    elif not _figure(message, "allocated") or not _figure(message, "free"):
        return None
    others = sum(held for held, _ in holders) or total - free - own
    if not total or others < _TELLING_SHARE * total:
        return None
    if not holders:
        told = msg("{size} was in use outside this process's PyTorch.", size=size(others))
    elif len(holders) == 1:
        told = msg("Process {pid} held {size}.", pid=holders[0][1], size=size(others))
    else:
        told = msg(
            "{count} other processes held {size}, pid {pid} the most.",
            count=len(holders),
            size=size(others),
            pid=holders[-1][1],
        )
    advice = msg(
        "Run nvidia-smi to see the other processes on that GPU. Kill any left from another run, "
        "or choose a free GPU with CUDA_VISIBLE_DEVICES. If they belong to this job, give each "
        "rank its own GPU, or each process less memory."
    )
    return told, advice


def _figure(message: str, name: str) -> str | None:
    found = re.search(_FIGURES[name], message)
    return found[found.lastindex or 0] if found else None


def _bytes(figure: str | None) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) (\w+)", figure or "")
    return float(found[1]) * _SCALES[found[2]] if found else 0
