"""Joins the functions that bcc compiled into programs, by the notes of bpf/bcc_loader.h."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from rankwatch.sources.bpf.bcc.programs import (
    CALL,
    INSTRUCTION,
    LOAD_WIDE,
    PSEUDO,
    Subprogram,
    returning,
)

_NOTE = struct.Struct("<6I")


class MapShape(NamedTuple):
    kind: int
    key_size: int
    value_size: int
    entries: int
    flags: int


class Linked(NamedTuple):
    code: bytes
    subprograms: list[Subprogram]


class Bytecode:
    def __init__(self, functions: Mapping[str, bytes]) -> None:
        self._functions = functions
        self.maps: dict[str, MapShape] = {}
        self._names: dict[int, str] = {}
        self._arguments: dict[str, int] = {}
        for function, code in functions.items():
            kind, _, name = function.partition("_")
            if kind in ("map", "subprogram"):
                number, *facts = _NOTE.unpack_from(code)
                self._names[number] = name
                if kind == "map":
                    self.maps[name] = MapShape(*facts)
                else:
                    self._arguments[name] = facts[0]

    def link(self, program: str, maps: Mapping[str, int], stubs: Mapping[str, int]) -> Linked:
        """With only what it calls. A subprogram in `stubs` just returns that value."""
        code = bytearray(self._functions[program])
        starts: dict[str, int] = {}
        index = 0
        while (position := index * INSTRUCTION.size) < len(code):
            operation, registers, offset, constant = INSTRUCTION.unpack_from(code, position)
            index += 1
            if operation == LOAD_WIDE and registers & PSEUDO:
                constant = maps[self._names[constant]]
            elif operation == CALL and (name := self._names.get(constant)):
                if name not in starts:
                    starts[name] = len(code) // INSTRUCTION.size
                    code += returning(stubs[name]) if name in stubs else self._body_of(name)
                registers, constant = PSEUDO, starts[name] - index
            INSTRUCTION.pack_into(code, position, operation, registers, offset, constant)
        called = [Subprogram(start, self._arguments[name]) for name, start in starts.items()]
        return Linked(bytes(code), called)

    def _body_of(self, subprogram: str) -> bytes:
        return self._functions[f"body_{subprogram}"]
