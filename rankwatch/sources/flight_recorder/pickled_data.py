"""Reads plain data in the form that PyTorch's C++ pickler gives it.

The `pickle` module is not used: a pickle can name code to run, and a few bytes can make that
module take gigabytes. Nothing here recurses, imports or calls what the file names.
"""

from struct import Struct, error
from typing import Any

from rankwatch.model.messages import msg
from rankwatch.model.record import Malformed

MAX_BYTES = 16 << 20
# These bound the time and the memory.
MAX_STEPS = 3_000_000
MAX_VALUES = 500_000
_MAX_KEY = 1024

_BYTE, _WORD = Struct("<B"), Struct("<I")
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False}
_NUMBERS = {ord("M"): Struct("<H"), ord("J"): Struct("<i"), ord("G"): Struct(">d")}
_GET = {ord("h"): _BYTE, ord("j"): _WORD}
_PUT = {ord("q"): _BYTE, ord("r"): _WORD}
_SMALL, _LONG, _TEXT, _MARK, _LIST, _DICT, _APPEND, _SET, _TUPLE, _STOP = b"K\x8aX(]}eut."
_SHORT_TUPLES = {ord(")"): 0, 0x85: 1, 0x86: 2, 0x87: 3}


def read_data(raw: bytes) -> object:
    """Return lists, maps with text keys, and scalars. Tuples become lists. Raises Malformed.

    A container can be in the result many times, and inside itself.
    """
    if len(raw) > MAX_BYTES:
        raise Malformed(msg("it is larger than {size}", size=f"{MAX_BYTES >> 20} MiB"))
    if not raw.startswith(b"\x80\x02"):
        raise Malformed(msg("it is not in PyTorch's pickle format"))
    try:
        return _evaluate(raw)
    except (IndexError, AttributeError, error):
        raise Malformed(msg("it is truncated or damaged")) from None


def _evaluate(raw: bytes) -> object:
    stack: list[Any] = []
    memo: list[object] = []
    marks: list[int] = []
    at, values = 2, 0
    for _ in range(MAX_STEPS):
        code = raw[at]
        at += 1
        if form := _GET.get(code):
            stack.append(memo[form.unpack_from(raw, at)[0]])
            at += form.size
        elif form := _PUT.get(code):  # PyTorch numbers them in order
            if form.unpack_from(raw, at)[0] != len(memo):
                raise IndexError
            memo.append(stack[-1])
            at += form.size
        elif code == _SMALL:
            stack.append(raw[at])
            at += 1
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in (_APPEND, _SET):
            items = _take(stack, marks.pop())
            if code == _SET:
                _set_items(stack[-1], items)
            else:
                stack[-1].extend(items)
        elif code == _STOP:
            return stack.pop()
        elif (values := values + 1) > MAX_VALUES:
            break
        elif code == _MARK:
            marks.append(len(stack))
        elif code == _TUPLE:
            stack.append(_take(stack, marks.pop()))
        elif code in _SHORT_TUPLES:
            stack.append(_take(stack, len(stack) - _SHORT_TUPLES[code]))
        else:
            value, at = _new_value(code, raw, at)
            stack.append(value)
    raise Malformed(msg("it holds too many values"))


def _new_value(code: int, raw: bytes, at: int) -> tuple[object, int]:
    """Return the value and the offset after it."""
    if code in (_LIST, _DICT):
        return [] if code == _LIST else {}, at
    if form := _NUMBERS.get(code):
        return form.unpack_from(raw, at)[0], at + form.size
    if code == _LONG and raw[at] <= 8:
        end = at + 1 + raw[at]
        return int.from_bytes(raw[at + 1 : end], "little", signed=True), end
    if code == _TEXT:
        end = at + _WORD.size + _WORD.unpack_from(raw, at)[0]
        return raw[at + _WORD.size : end].decode(errors="replace"), end
    raise Malformed(msg("it holds more than plain data"))


def _take(stack: list[Any], start: int) -> list[Any]:
    items = stack[start:]
    del stack[start:]
    return items


def _set_items(mapping: dict[str, object], items: list[Any]) -> None:
    keys = items[::2]
    if len(items) % 2 or set(map(type, keys)) - {str} or max(map(len, keys), default=0) > _MAX_KEY:
        raise Malformed(msg("it has a key that is not a short string"))
    mapping.update(zip(keys, items[1::2], strict=True))
