"""Turns the bytes of a file that a person saved into text."""

UNICODE = ["utf_8", "utf_16"]
# Among all that it knows, the library takes a GBK log for mac_latin2.
UNICODE_OR_CHINESE = [*UNICODE, "gb18030"]


def guess_encoding(content: bytes, candidates: list[str]) -> str:
    """Returns the candidate that fits best, or the first if none does."""
    from charset_normalizer import from_bytes  # late, since it is slow to import

    best = from_bytes(content, cp_isolation=candidates, preemptive_behaviour=False).best()
    return best.encoding if best else candidates[0]


def decode_text(content: bytes, candidates: list[str] = UNICODE_OR_CHINESE) -> str:
    """Returns it without a byte order mark, and with U+FFFD for what cannot be read."""
    return content.decode(guess_encoding(content, candidates), "replace").removeprefix("\ufeff")
