"""Builds HTML and SVG. Whatever is not yet `Markup` is escaped, so a job's text stays text."""

from html import escape

from rankwatch.model.text import printable
from rankwatch.render.language import translate


class Markup(str):
    pass


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """In an attribute's name `_` stands for `-`, or is dropped from its end."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(translate(str(value))))}"'
        for key, value in attributes.items()
        if value is not None
    )
    end = "" if name == "meta" else f"</{name}>"
    return Markup(f"<{name}{written}>{joined(*children)}{end}")


def joined(*parts: str) -> Markup:
    return Markup(
        "".join(
            each if isinstance(each, Markup) else escape(printable(translate(each)))
            for each in parts
        )
    )


def preformatted(lines: list[str]) -> Markup:
    parts = (part for line in lines for part in (line.expandtabs(), Markup("\n")))
    return tag("pre", *parts)


def bullets(items: list[str]) -> Markup:
    return tag("ul", *(tag("li", each) for each in items))


def section(title: str, *content: str) -> Markup:
    """Nothing, if there is no content."""
    return tag("section", tag("h2", title), *content) if any(content) else Markup()
