"""Takes from a dump what diagnosis needs: each group's oldest unfinished calls, and its ranks."""

import math
import os
import re
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from rankwatch.model.dumps import Dump, DumpedCall
from rankwatch.model.heartbeats import SAME_SIZE_EVERYWHERE, UNKNOWN_OP, QueuedCall
from rankwatch.model.identity import digest
from rankwatch.model.masking import mask_path
from rankwatch.model.messages import msg
from rankwatch.model.record import Malformed
from rankwatch.model.report import Frame
from rankwatch.model.text import is_library
from rankwatch.sources.flight_recorder.pickled_data import MAX_BYTES, read_data

T = TypeVar("T")

# A dump can refer to one large value many times, so whatever is looked at has a bound.
_MAX_ENTRIES = 50_000
_MAX_GROUPS = 1024
_MAX_UNFINISHED = 64
_MAX_RANKS_TEXT = 4 << 20  # of all groups
_MAX_TENSORS = 1024
_MAX_DIMENSIONS = 16
_MAX_FRAMES = 256
_MAX_TEXT = 512
_MILLISECOND = 1_000_000

# By how PyTorch's name begins, without its underscores. The first that fits counts.
_OPERATIONS = {
    "allreducebarrier": "barrier", "barrier": "barrier", "allreduce": "all_reduce",
    "allgather": "all_gather", "reducescatter": "reduce_scatter", "alltoall": "all_to_all",
    "broadcast": "broadcast", "reduce": "reduce", "gather": "gather", "scatter": "scatter",
    "send": "send", "recv": "recv",
}  # fmt: skip


class _Launch(NamedTuple):
    """A call, or a batch of calls. Of a batch only the last entry shows the state."""

    numbers: tuple[int, int]  # of the group's collectives, and of its sends and receives
    entries: list[dict[str, Any]]


def read_dump(descriptor: int, rank: int) -> Dump:
    """Read the dump of that rank from an open regular file. Raises Malformed and OSError."""
    status = os.fstat(descriptor)
    data = read_data(os.pread(descriptor, min(status.st_size, MAX_BYTES + 1), 0))
    entries = _get(data, "entries", list) if isinstance(data, dict) else data
    if not isinstance(entries, list) or not 0 < len(entries) <= _MAX_ENTRIES:
        raise Malformed(msg("it has no calls, or too many"))
    if isinstance(entries[0], dict) and "seq_id" in entries[0]:
        raise Malformed(msg("this old PyTorch does not count collectives and sends separately"))
    groups = _groups(_get(data, "pg_config", dict), rank)
    entered = {identity: 0 for identity, _ in groups.values()}
    oldest: dict[tuple[str, bool], _Launch] = {}
    for name, launch in _launches(entries):
        if name not in groups:
            raise Malformed(msg("it has a call of a group that does not list its rank"))
        group, is_transfer = groups[name][0], _is_transfer(launch)
        if not is_transfer:
            entered[group] = launch.numbers[0]
        if _get(launch.entries[-1], "state", str) != "completed":
            oldest.setdefault((group, is_transfer), launch)
        elif not is_transfer:  # a group's collectives finish in order
            oldest.pop((group, False), None)
    if len(oldest) > _MAX_UNFINISHED:
        raise Malformed(msg("too many of its groups have unfinished calls"))
    if entries[0].get("record_id") and any(
        launch.entries[0] is entries[0] for launch in oldest.values()
    ):
        raise Malformed(msg("its oldest unfinished call may have been overwritten"))
    calls = [_call(group, launch) for (group, _), launch in oldest.items()]
    awaited = {call.group for call in calls}
    return Dump(
        rank=rank,
        world_size=max(len(ranks) for _, ranks in groups.values()),
        written=status.st_mtime_ns,
        last_queued=_get(entries[-1], "time_created_ns", int),
        entered=entered,
        unfinished=calls,
        members={identity: ranks for identity, ranks in groups.values() if identity in awaited},
    )


def _get(mapping: object, key: str, kind: type[T]) -> T:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    if not isinstance(value, kind):
        raise Malformed(msg("it lacks a valid {key}", key=key))
    return value


def _groups(config: dict[str, Any], rank: int) -> dict[str, tuple[str, list[int]]]:
    """Return each group's identity and ranks, by its name. Two groups can share a name."""
    texts = {name: _get(group, "ranks", str) for name, group in config.items()}
    if len(texts) > _MAX_GROUPS or sum(map(len, texts.values())) > _MAX_RANKS_TEXT:
        raise Malformed(msg("it has too many groups or ranks"))
    groups = {name: (digest(name[:_MAX_TEXT], text), _ranks(text)) for name, text in texts.items()}
    return {name: group for name, group in groups.items() if rank in group[1]}


@lru_cache(2)  # so that the dumps of a large job share one list
def _ranks(text: str) -> list[int]:
    return [int(number[0]) for number in re.finditer(r"[0-9]{1,7}", text)]


def _launches(entries: list[Any]) -> list[tuple[str, _Launch]]:
    """Return them in order, each with the name of its group."""
    launches: list[tuple[str, _Launch]] = []
    latest: dict[str, _Launch] = {}
    for entry in entries:
        name = next(iter(_get(entry, "process_group", list)), None)
        if not isinstance(name, str) or len(name) > _MAX_TEXT:
            raise Malformed(msg("it lacks a valid {key}", key="process_group"))
        # No other backend records when a call has finished.
        if not _get(entry, "profiling_name", str).startswith("nccl:"):
            raise Malformed(msg("it is not from the NCCL backend"))
        numbers = _get(entry, "collective_seq_id", int), _get(entry, "p2p_seq_id", int)
        if name not in latest or latest[name].numbers != numbers:
            latest[name] = _Launch(numbers, [])
            launches.append((name, latest[name]))
        latest[name].entries.append(entry)
    return launches


def _is_transfer(launch: _Launch) -> bool:
    return _get(launch.entries[0], "is_p2p", bool)


def _call(group: str, launch: _Launch) -> DumpedCall:
    first, is_transfer = launch.entries[0], _is_transfer(launch)
    # A batch ends in an entry that stands for all of it.
    ops = {_operation(entry) for entry in launch.entries[:-1] or [first]}
    is_single = len(launch.entries) == 1
    op = ops.pop() if len(ops) == 1 and (is_single or is_transfer) else UNKNOWN_OP
    is_even = op in SAME_SIZE_EVERYWHERE and not first["profiling_name"].endswith("_v")
    return DumpedCall(
        group=group,
        call=QueuedCall(launch.numbers[is_transfer], op, _elements(first) if is_even else None),
        is_transfer=is_transfer,
        queued=_get(first, "time_created_ns", int),
        timeout=_get(first, "timeout_ms", int) * _MILLISECOND,
        frame=_own_frame(first),
    )


def _operation(entry: dict[str, Any]) -> str:
    name = entry["profiling_name"][len("nccl:") : 32].replace("_", "").lower()
    return next((op for start, op in _OPERATIONS.items() if name.startswith(start)), UNKNOWN_OP)


def _elements(entry: dict[str, Any]) -> int | None:
    shapes = _get(entry, "input_sizes", list)
    is_plain = len(shapes) <= _MAX_TENSORS and all(
        isinstance(shape, list)
        and len(shape) <= _MAX_DIMENSIONS
        and all(isinstance(length, int) for length in shape)
        for shape in shapes
    )
    count = sum(map(math.prod, shapes)) if is_plain else 0
    return count if 0 < count < 1 << 63 else None


def _own_frame(entry: dict[str, Any]) -> Frame | None:
    """PyTorch leaves the stacks out when the rank holds Python's lock."""
    for frame in _get(entry, "frames", list)[:_MAX_FRAMES] if "frames" in entry else ():
        file, function = _get(frame, "filename", str), _get(frame, "name", str)
        if len(file) <= _MAX_TEXT and file.endswith(".py") and not is_library(file):
            return Frame(mask_path(file), _get(frame, "line", int), mask_path(function[:_MAX_TEXT]))
    return None
