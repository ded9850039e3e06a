"""Masks secrets in commands and output. Sources apply it before anything is kept."""

from collections.abc import Iterable
from functools import lru_cache

from rankwatch.model.secrets import formats, named, randomness
from rankwatch.model.secrets.patterns import compiled, lowered

MASK = "***"

_LONG_WORD = r"[\w.~:=+/-]{15,}"
_UNLIKE_A_NAME = r"[A-Z][A-Za-z]?[A-Z0-9]|\d[a-z]{0,8}\d[a-z]|\d{10}|[a-z]{16}|[a-z]\d[a-z]"

# A word in a command, and the flags whose value is then a secret.
_SECRET_FLAGS = {
    "curl": ("-u", "--user"),
    "sshpass": ("-p",),
    "redis-cli": ("-a",),
    "login": ("-p", "--relogin"),
    "wandb": ("login",),
}


def mask_command(arguments: list[str]) -> list[str]:
    masked = []
    flags: set[str] = set()
    needs = None  # of this argument, if it is the value of the one before
    is_list = False
    for argument in arguments:
        option = named.option_in(argument)
        name, equals, value = argument.partition("=")
        if needs is not None and not argument.startswith("--") and named.is_secret(argument, needs):
            masked.append(MASK)
            needs = named.LONG_RUN if is_list else None
            continue
        if option and equals and named.is_secret(value, option.needs):
            masked.append(f"{mask_text(name)}={MASK}")
        else:
            masked.append(mask_text(argument))
        needs, is_list = named.ANY_VALUE if argument in flags else None, False
        if option and not equals:
            needs, is_list = option.needs if option.is_flag else named.LONG_RUN, option.is_plural
        flags.update(_SECRET_FLAGS.get(argument.rpartition("/")[2], ()))
    return masked


def mask_text(text: str) -> str:
    lower = lowered(text)
    spans = [*named.find_named_values(text, lower), *formats.find_by_surroundings(lower)]
    if "PRIVATE KEY" in text or any(map(_may_be_a_token, compiled(_LONG_WORD).findall(text))):
        spans += formats.find_tokens(text)
        spans += randomness.find_random_words(text)
        spans += randomness.find_private_keys(text)
    if "\n" in text:
        spans += named.find_values_below_their_names(text, lower)
    return _without(text, spans) if spans else text


def _may_be_a_token(word: str) -> bool:
    """Spares most paths and names the search for formats."""
    return bool(compiled(_UNLIKE_A_NAME).search(word))


def mask_across_lines(lines: list[str]) -> list[str]:
    """Mask what only the lines around it show to be a secret. Each still needs `mask_text`."""
    text = "\n".join(lines)
    below = named.find_values_below_their_names(text, lowered(text))
    spans = [*below, *randomness.find_private_keys(text)]
    return _without(text, spans).split("\n") if spans else lines


def _without(text: str, spans: Iterable[tuple[int, int]]) -> str:
    kept: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not kept:
            kept.append(text[done:start])
        done = max(done, end)
    return MASK.join([*kept, text[done:]])


mask_output = mask_text
# The same few paths make up most stacks.
mask_path = lru_cache(1024)(mask_text)
