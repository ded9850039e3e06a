"""Names the call that a rank waits in, such as 'all_reduce #11 of 4 KiB'."""

from rankwatch.diagnosis.hangs.positions import Position
from rankwatch.model.heartbeats import TRANSFERS, AnyCall
from rankwatch.model.messages import msg, plural
from rankwatch.model.text import size


def name_call(position: Position, differing: AnyCall | None = None, with_size: bool = False) -> str:
    """`differing` is its call at which the ranks parted, which is named instead."""
    call = differing or position.call
    if not call:
        return (
            msg("the rendezvous") if position.in_rendezvous else position.op or msg("a collective")
        )
    number = _number(position, differing)
    name = call.op if number is None else f"{call.op} #{number}"
    if with_size and call.size:
        return msg("{call} of {size}", call=name, size=size(call.size))
    if with_size and call.elements:
        return plural(
            call.elements, "{call} of {count} element", "{call} of {count} elements", call=name
        )
    return name


def explain_number(position: Position, differing: AnyCall | None = None) -> list[str]:
    """Return a sentence on the number in the call's name, if it has one."""
    if not (number := _number(position, differing)):
        return []
    if not position.uses_nccl and any(each.transfers for each in position.heartbeat.used):
        return []  # gloo's numbers count sends and receives too
    return [
        msg(
            "#{number} means the {nth} collective of the process group.",
            number=number,
            nth=_ordinal(number),
        )
    ]


def _number(position: Position, differing: AnyCall | None) -> int | None:
    call = differing or (position.call if position.has_exact_count else None)
    return call.number if call and call.op not in TRANSFERS else None


def _ordinal(number: int) -> str:
    match 0 if 11 <= number % 100 <= 13 else number % 10:
        case 1:
            return msg("{number}st", number=number)
        case 2:
            return msg("{number}nd", number=number)
        case 3:
            return msg("{number}rd", number=number)
    return msg("{number}th", number=number)
