"""Typed records that convert to and from plain data.

They stand in for dataclasses, whose import alone would double the start-up of `rankwatch why`.
"""

from __future__ import annotations

from types import GenericAlias, NoneType, UnionType

from rankwatch.model.messages import Message, with_source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar, TypeVar

    from typing_extensions import Self, dataclass_transform

    T = TypeVar("T")
else:

    def dataclass_transform():
        return lambda cls: cls


_SCALARS = frozenset({int, str, float, bool, NoneType})


class Malformed(ValueError):
    """Data that does not have the shape of the record it should be."""


@dataclass_transform()
class Record:
    """Fields are declared by annotation. Subclasses must not postpone their annotations."""

    _types: ClassVar[dict[str, Any]] = {}
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        cls._types = {**cls._types, **cls.__annotations__}
        cls._defaults = {name: getattr(cls, name) for name in cls._types if hasattr(cls, name)}
        cls.__init__ = Record.__init__  # type: ignore[method-assign]

    def __init__(self, *values: Any, **named: Any) -> None:
        """Replaced at first use, so that a class that is never used costs nothing."""
        kind = type(self)
        kind.__init__ = _write_constructor(kind.__name__, kind._types, kind._defaults)  # type: ignore[method-assign]
        kind.__init__(self, *values, **named)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**vars(self), **changes})

    def to_dict(self, messages: bool = False) -> dict[str, Any]:
        """With `messages`, a further key of that name keeps its sentences translatable."""
        plain = vars(self).copy()
        for name, value in vars(self).items():
            if (kind := type(value)) in _SCALARS:
                continue
            if kind is list and not value:  # as most are
                plain[name] = []
            else:
                plain[name] = to_plain(value, messages)
                if messages and kind in (Message, list) and (sources := _sources(value)):
                    plain.setdefault("messages", {})[name] = sources
        return plain

    @classmethod
    def from_dict(cls, data: object) -> Self:
        """Unknown keys are ignored and absent ones take their default, so formats can grow."""
        if not isinstance(data, dict):
            raise Malformed(f"expected a map, not {type(data).__name__}")
        values = {}
        for name, kind in cls._types.items():
            if name in data:
                value = data[name]
                try:
                    values[name] = value if type(value) is kind else _convert(kind, value)
                except Malformed as error:
                    raise Malformed(f"{name}: {error}") from None
            elif name not in cls._defaults:
                raise Malformed(f"{name} is missing")
        if isinstance(sources := data.get("messages"), dict):
            for name in sources.keys() & values.keys():
                values[name] = _with_sources(values[name], sources[name])
        return cls(**values)


def _sources(value: Any) -> Any:
    if type(value) is Message:
        return value.source
    if type(value) is list and value and isinstance(value[0], str):
        sources = [getattr(each, "source", None) for each in value]
        return sources if any(sources) else None
    return None


def _with_sources(value: Any, sources: Any) -> Any:
    """Only `translate` looks into a source, and it trusts none."""
    if type(sources) is not list:
        return value
    if type(value) is list and len(value) == len(sources):
        return list(map(_with_sources, value, sources))
    return with_source(value, sources) if type(value) is str else value


def _write_constructor(name: str, types: dict[str, Any], defaults: dict[str, Any]) -> Any:
    """Generated from the field names, since a loop over them is five times slower."""
    parameters = [f"{each}=defaults[{each!r}]" if each in defaults else each for each in types]
    lines = [f"def __init__({', '.join(['self', *parameters])}):", " pass"]
    for each in types:
        shared = isinstance(defaults.get(each), list | dict)
        copy = f".copy() if {each} is defaults[{each!r}] else {each}" if shared else ""
        lines.append(f" self.{each} = {each}{copy}")
    namespace = {"defaults": defaults}
    exec(compile("\n".join(lines), f"<record {name}>", "exec"), namespace)
    return namespace["__init__"]


def to_plain(value: Any, messages: bool = False) -> Any:
    """Lists, maps with text keys, and scalars. A dict field becomes a list of pairs."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Record):
        return value.to_dict(messages)
    if type(value) is Message:
        return str.__str__(value)
    if isinstance(value, tuple) and type(value) is not tuple:  # a named tuple of scalars
        return list(value)
    items = value.items() if isinstance(value, dict) else value
    return [item if type(item) in _SCALARS else to_plain(item, messages) for item in items]


def from_plain(kind: type[T], data: object) -> T:
    value: T = _convert(kind, data)
    return value


def _convert(kind: Any, data: Any) -> Any:
    if type(data) is kind:
        return data
    if isinstance(kind, UnionType):
        return None if data is None else _convert(kind.__args__[0], data)
    if kind is float and type(data) is int:
        return float(data)
    if kind in _SCALARS:
        raise Malformed(f"expected {kind.__name__}, not {type(data).__name__}")
    if not isinstance(kind, GenericAlias) and issubclass(kind, Record):
        return kind.from_dict(data)
    if not isinstance(data, list):
        raise Malformed(f"expected a list, not {type(data).__name__}")
    if not isinstance(kind, GenericAlias):
        return kind(*data)  # a named tuple of scalars
    if kind.__origin__ is dict:
        key_kind, value_kind = kind.__args__
        return {_convert(key_kind, key): _convert(value_kind, value) for key, value in data}
    return [_convert(kind.__args__[0], item) for item in data]
