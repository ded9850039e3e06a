"""Sentences that remember their template, so that a reader can have them in another language.

A message is an English `str`, and any operation on it gives a plain one, which stays English.
Its source is plain data, which records store and send beside the text:

    [template, {name: value}]           from msg
    [singular, {name: value}, count]    from plural
    [separator, [part, ...]]            from join
    [None, part]                        from sentence

A value or part is a source again, or text that is never translated.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeAlias

    Source: TypeAlias = list[Any]


class Message(str):
    __slots__ = ("source",)
    source: Source

    def __str__(self) -> str:
        """Return the message itself, so that `str(error)` can be translated."""
        return self


def msg(template: str, /, **values: object) -> Message:
    """Return the template with each {name} filled in. It must be a literal, to be extracted."""
    if not values:
        return with_source(template, [template, {}])
    return with_source(template.format_map(values), [template, _sources(values)])


def plural(count: int, singular: str, several: str, /, **values: object) -> Message:
    """Return the form for `count`, which the templates can show as {count}."""
    values.setdefault("count", f"{count:,}")
    text = (singular if count == 1 else several).format_map(values)
    return with_source(text, [singular, _sources(values), count])


def join(parts: Iterable[str], separator: str = " ") -> Message:
    """Return the parts with a separator between them, which is translated if it is a message."""
    parts = list(parts)
    return with_source(separator.join(parts), [source_of(separator), list(map(source_of, parts))])


def listed(parts: Iterable[str]) -> Message:
    # Translators: between the items of a list.
    return join(parts, msg(", "))


def sentence(text: str) -> Message:
    """Return the text with a capital letter."""
    return with_source(text[:1].upper() + text[1:], [None, source_of(text)])


def with_source(text: str, source: Source) -> Message:
    message = Message(text)
    message.source = source
    return message


def source_of(value: object) -> Source | str:
    if type(value) is Message:
        return value.source
    text = str(value)  # that of an error can be a message
    return text.source if type(text) is Message else str.__str__(text)


def edit_values(text: str, edit: Callable[[str], str]) -> str:
    """Return `edit(text)`. In a message, it is also applied to each value."""

    def edited(part: Any) -> Any:
        if isinstance(part, str):
            return edit(part)
        if isinstance(part, dict):
            return {name: edited(value) for name, value in part.items()}
        return list(map(edited, part)) if isinstance(part, list) else part

    changed = edit(str.__str__(text))
    return with_source(changed, edited(text.source)) if type(text) is Message else changed


def _sources(values: dict[str, object]) -> dict[str, Source | str]:
    return {name: source_of(value) for name, value in values.items()}
