"""Masks secrets in a command line. Sources apply it before anything is kept."""

import re

MASK = "***"

# The last word decides, so --tokenizer and --max-tokens stay readable.
_SECRET_NAME = (
    r"(?:token|secret|password|passwd|passphrase|pass|pwd|credentials?|auth|key)(?:[-_]id)?"
)
_WORD_START = r"(?:(?<![a-z])|(?<=api)|(?<=access)|(?<=auth)|(?<=secret)|(?<=pg))"
_VALUE = r"""(?:"[^"]*"?|'[^']*'?|[^\s"',;&]+)"""
_SECRET_OPTION = re.compile(rf"--?(?:[\w.-]*[-_.]|api)?{_SECRET_NAME}(=|$)|(?:--re)?login$", re.I)
_AFTER_PREFIX = [
    re.compile(pattern, re.I)
    for pattern in (
        r"""(\b(?:bearer|authorization:\s*(?:basic|token))\s+)[^\s"']+""",
        rf"""({_WORD_START}{_SECRET_NAME}["']?\s?[=:]\s?){_VALUE}""",
        rf"((?<!\S)--?(?:[\w.-]{{0,64}}[-_.]|api)?{_SECRET_NAME}\s+)(?!-){_VALUE}",
        rf"(\bwandb\s+login\s+(?:--\S+\s+)*)(?!-){_VALUE}",
        r"(://[^/\s:@]{0,256}:)[^/\s]+(?=@)",
        r"([?&](?:sig|signature|x-amz-signature|x-goog-signature)=)[^&\s]+",
    )
]
_WELL_KNOWN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{16,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|wandb_v1_\w{20,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]*)"
)


def mask_command(arguments: list[str]) -> list[str]:
    masked = []
    value_is_secret = False
    for argument in arguments:
        option = _SECRET_OPTION.match(argument)
        if value_is_secret and not argument.startswith("--"):
            masked.append(MASK)
        elif option and option[1]:
            masked.append(option[0] + MASK)
        else:
            masked.append(mask_text(argument))
        value_is_secret = bool(option and not option[1])
    return masked


def mask_text(text: str) -> str:
    for pattern in _AFTER_PREFIX:
        text = pattern.sub(rf"\1{MASK}", text)
    return _WELL_KNOWN.sub(MASK, text)
