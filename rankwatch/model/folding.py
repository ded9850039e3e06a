"""Many nodes or ranks in a few words.

ClusterShell folds names too, but it is an extra, and reads its settings when it is imported.
"""

import re
from collections.abc import Iterable

from rankwatch.model.messages import join, msg, plural
from rankwatch.model.text import rank_list

_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.S)
_ROOM_FOR_RANKS = 26
_ROOM_FOR_NODES = 30


def fold_names(names: Iterable[str]) -> str:
    """'gpu[01-03,07],login', as --hosts takes it."""
    numbers: dict[tuple[str, str], list[str]] = {}
    plain = []
    for name in sorted(set(names)):
        if parts := _LAST_NUMBER.fullmatch(name):
            numbers.setdefault((parts[1], parts[3]), []).append(parts[2])
        else:
            plain.append(name)
    folded = [f"{before}{_spans(each)}{after}" for (before, after), each in numbers.items()]
    return ",".join(sorted(folded + plain))


def some_nodes(names: Iterable[str], room: int = _ROOM_FOR_NODES) -> str:
    """Their folded names or, where that is too long, as many as fit and their number."""
    distinct = set(names)
    folded = fold_names(distinct)
    if len(folded) <= room or len(distinct) == 1:
        return folded
    count = msg("... ({count} nodes)", count=f"{len(distinct):,}")
    head = folded[: room - len(count)]
    start = head.rpartition(",")[0] + "," if "," in head else head
    return join([start, count], "")


def some_ranks(ranks: list[int]) -> str:
    named = rank_list(ranks)
    if len(named) <= _ROOM_FOR_RANKS:
        return named
    return plural(len(set(ranks)), "{count} rank", "{count} ranks")


def _spans(numbers: list[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    spans: list[list[str]] = []
    for number in sorted(numbers, key=lambda each: (len(each), each)):
        if spans and number == str(int(spans[-1][1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return f"[{','.join(low if low == high else f'{low}-{high}' for low, high in spans)}]"
