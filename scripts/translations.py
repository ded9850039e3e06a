"""Brings the catalogues in po/ up to date with the code, and lists what they lack.

Give a language, such as `ja`, to begin its catalogue.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from babel.messages.catalog import Catalog, Message
from babel.messages.pofile import read_po, write_po

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGE = CHECKOUT / "rankwatch"
FOLDER = CHECKOUT / "po"
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def extract() -> Catalog:
    """Return the messages in the code. Raise ValueError for one that cannot be translated."""
    template = Catalog()
    for file in sorted(PACKAGE.rglob("*.py")):
        code, name = file.read_text(), str(file.relative_to(PACKAGE))
        lines = code.splitlines()
        calls = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
        for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
            if forms := _templates(call, name):
                note = lines[call.lineno - 2].partition("# Translators: ")[2]
                text = forms[0] if len(forms) == 1 else tuple(forms)
                template.add(text, locations=[(name, 0)], auto_comments=[note] * bool(note))
    return template


def _templates(call: ast.Call, file: str) -> list[str]:
    function = call.func.id if isinstance(call.func, ast.Name) else None
    if function not in ("msg", "plural"):
        return []
    arguments = call.args[function == "plural" :]
    forms = [str(each.value) for each in arguments if isinstance(each, ast.Constant)]
    if len(forms) < len(arguments):
        raise ValueError(f"{file}:{call.lineno}: the template is not a literal")
    # A value that is not shown would be stored and sent unnoticed.
    given = {keyword.arg for keyword in call.keywords} - {"count"}
    if None not in given and given != set().union(*map(_names, forms)) - {"count"}:
        raise ValueError(f"{file}:{call.lineno}: the values are not those of the template")
    if call.keywords and re.search(r"[{}]", _PLACEHOLDER.sub("", "".join(forms))):
        raise ValueError(f"{file}:{call.lineno}: a placeholder is only a name, and braces a value")
    return forms


def read(file: Path) -> Catalog:
    with file.open("rb") as content:
        return read_po(content)


def write(catalogue: Catalog, file: Path) -> None:
    with file.open("wb") as content:
        # The translations of reworded messages stay in git's history.
        write_po(content, catalogue, width=0, include_lineno=False, ignore_obsolete=True)


def problems(catalogue: Catalog, template: Catalog) -> Iterator[str]:
    """Yield a line for each message that is not translated, has other placeholders, or is gone."""
    for message in filter(_has_text, template):
        english = _forms(message.id)
        entry = catalogue.get(english[0])
        if not entry or entry.fuzzy or not all(_forms(entry.string)):
            yield f"not translated: {english[-1]}"
        elif any(_names(form) != _names(english[-1]) for form in _forms(entry.string)[-1:]):
            yield f"other placeholders: {english[-1]}"
    for entry in filter(_has_text, catalogue):
        if entry.id not in template:
            yield f"not in the code: {entry.id}"


def main(languages: list[str]) -> int:
    template, found = extract(), []
    for file in sorted({*FOLDER.glob("*.po"), *(FOLDER / f"{each}.po" for each in languages)}):
        catalogue = read(file) if file.exists() else Catalog(file.stem, fuzzy=False)
        catalogue.update(template, update_creation_date=False)
        write(catalogue, file)
        found += [f"{file.name}: {problem}" for problem in problems(catalogue, template)]
    print(*found, f"{len(template):,} messages, {len(found):,} problems", sep="\n")
    return int(bool(found))


def _has_text(message: Message) -> bool:
    return bool(message.id)


def _forms(text: object) -> list[str]:
    return list(text) if isinstance(text, list | tuple) else [str(text or "")]


def _names(text: str) -> set[str]:
    return set(_PLACEHOLDER.findall(text))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
