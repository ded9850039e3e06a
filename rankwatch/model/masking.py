"""Masks secrets in commands and output. Sources apply it before anything is kept."""

import re
from functools import lru_cache

MASK = "***"

# The last word decides, so --tokenizer and --max-tokens stay readable.
_NOT_A_TOKENIZERS = "".join(
    f"(?<!{each}[-_])" for each in ("pad", "eos", "bos", "unk", "sep", "cls", "mask")
)
_SECRET_NAME = (
    rf"(?:{_NOT_A_TOKENIZERS}token|password|passwd|passphrase|pass|pwd|credentials?|auth"
    r"|(?:key|secret)(?:[-_]id)?)"
)
# A repr spells a line break as a letter, a URL a separator as digits, and a colour ends in m.
_AFTER_AN_ESCAPE = r"(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})|(?<=[\d\[]m)"
_WORD_START = (
    rf"(?:(?<![a-z])|{_AFTER_AN_ESCAPE}|(?-i:(?<=[a-z])(?=[A-Z]))"
    r"|(?<=api)|(?<=access)|(?<=auth)|(?<=secret)|(?<=pg)|(?<=hf))"
)
_BARE = r"""[^\s"',;&]"""
_VALUE = (
    r"""(?:[bru]?"[^"]*"?|[bru]?'[^']*'?|\\"[^"]*"?"""
    rf"|\w{{0,32}}[(\[][^)\]\n]{{0,256}}[)\]]?{_BARE}*|{_BARE}+)"
)
# As in a shell, JSON, a subscript, an annotated default and Megatron's table of arguments.
_ASSIGNED = r"""(?:\\?["']\]?)?[ \t]*(?:=|:(?: \w+ =)?|(?<= )\.{3,})\s?[ \t]*"""
_OPTION_START = rf"--?(?:[\w.-]{{0,64}}?{_WORD_START})?"
_SECRET_OPTION = re.compile(rf"{_OPTION_START}{_SECRET_NAME}(=|$)|(?:--re)?login$", re.I)
_SECRET_SETTING = re.compile(rf"([\w.+-]{{0,128}}?{_WORD_START}{_SECRET_NAME}=)\S+$", re.I)
_AFTER_PREFIX = [
    re.compile(pattern, re.I)
    for pattern in (
        r"""(\b(?:bearer|authorization["']?:\s*["']?(?:basic|token))\s+)[^\s"']+""",
        rf"({_WORD_START}{_SECRET_NAME}{_ASSIGNED}){_VALUE}",
        rf"""(["']{_OPTION_START}{_SECRET_NAME}["'],\s*)(?!["']-){_VALUE}""",
        rf"((?<!\S){_OPTION_START}{_SECRET_NAME}\s+)(?!-){_VALUE}",
        rf"(\bwandb\s+login\s+(?:--\S+\s+)*)(?!-){_VALUE}",
        r"(://[^/\s:@]{0,256}:)[^/\s]+(?=@)",
        r"(\bhttps?://)[^/\s:@]+(?=@)",
        r"(hooks\.slack\.com/|/api/webhooks/)\S+",
        r"(\bsshpass\s+-p\s*|\bcurl\b.{0,256}?\s(?:-u|--user)\s+[^\s:]*:)\S+",
        r"([?&](?:sig|signature|x-amz-signature|x-goog-signature)=)[^&\s]+",
    )
]
# Spares most lines the patterns above.
_MAY_HOLD_A_SECRET = re.compile(
    r"token|secret|pass|pwd|cred|auth|key|bearer|login|://|hooks|curl|sig"
)
_PLAIN_WORD_BEFORE_PROSE = re.compile(
    r"(?<=[a-z] )(?<!api )(?<!ret )(?<!ess )(?<!auth )((?:key|token|pass): )"
    r"(?=['\"]?(?:[A-Za-z_.<>|/-]{1,19}|\d{1,6})(?![\w+=]))"
)
_SECRET_FLAGS = {"curl": ("-u", "--user"), "sshpass": ("-p",)}
_WELL_KNOWN = re.compile(
    rf"(?=[hsgxAwe])(?:\b|{_AFTER_AN_ESCAPE})"
    r"(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{16,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|wandb_v1_\w{20,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]*)"
)


def mask_command(arguments: list[str]) -> list[str]:
    masked = []
    value_is_secret = False
    flags = _SECRET_FLAGS.get(arguments[0].rpartition("/")[2] if arguments else "", ())
    for argument in arguments:
        option = _SECRET_OPTION.match(argument)
        if value_is_secret and not argument.startswith("--"):
            masked.append(MASK)
        elif option and option[1]:
            masked.append(option[0] + MASK)
        elif setting := _SECRET_SETTING.match(argument):
            masked.append(setting[1] + MASK)
        else:
            masked.append(mask_text(argument))
        value_is_secret = bool(option and not option[1]) or argument in flags
    return masked


def mask_output(text: str) -> str:
    """Prose says "missing key: lr" too, so there a value after a plain word must look secret."""
    pieces = _PLAIN_WORD_BEFORE_PROSE.split(text)
    return "".join(each if index % 2 else mask_text(each) for index, each in enumerate(pieces))


def mask_text(text: str) -> str:
    if not _MAY_HOLD_A_SECRET.search(text.lower()):
        return _WELL_KNOWN.sub(MASK, text)
    for pattern in _AFTER_PREFIX:
        text = pattern.sub(rf"\1{MASK}", text)
    return _WELL_KNOWN.sub(MASK, text)


# The same few paths make up most stacks.
mask_path = lru_cache(1024)(mask_text)
