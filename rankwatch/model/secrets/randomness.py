"""Tells generated text from words, numbers and names, and so finds keys that nothing names."""

from bisect import bisect

from rankwatch.model.secrets.patterns import Spans, compiled

_CAPITALISED = r"[A-Z]{1,5}\d?[a-z]{2,16}\d?|(?:A[st]|By|I[dns]|No|O[fnr]|To|Up)(?![a-z])"
_LETTERS = rf"[a-z]{{1,19}}|[A-Z]{{1,16}}|[a-z]{{0,16}}(?:{_CAPITALISED}){{1,8}}[A-Z]{{0,4}}"
_ORDINARY = rf"\d{{1,15}}(?:[ex]\d{{1,5}})?|0x[0-9a-f]{{1,16}}|\d{{0,4}}(?:{_LETTERS})\d{{0,6}}"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-"
_PATH = r"(?:~|\.{0,2})/(?:[a-z.][a-z0-9_.-]{1,20}(?:/|$)|[A-Z][a-z]{2,12}/)"

_LONG_WORD = r"[\w+/-]{24,}"
_FURTHER_PARTS = r"(?:[.=]{1,3}[\w+/-]{6,})*={0,2}"
# Of one case, with letters that no hash has.
_BASE36 = r"(?:[A-Za-z]{1,12}[-_]){0,2}(?:(?=.*[g-z])[a-z0-9]{30,}|(?=.*[G-Z])[A-Z0-9]{30,})"
_PIECE = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+"
# A path, a C++ symbol, or a digest that says so.
_NO_KEY = r"(?:^|/)[a-z0-9_-]{3,}/|(?:^|_)_Z[A-Z\d]|^sha\d{1,3}-"

_KEY_MARKER = r"PRIVATE KEY(?: BLOCK)?-----"
# A line of PEM, OpenSSH or MIME, with the n of a spelled line break before it.
_KEY_LINE = r"(?<![\w+/.-])(?:[A-Za-z0-9+/]{64,65}|[A-Za-z0-9+/]{70,71}|[A-Za-z0-9+/]{76,77})"
_KEY_LINE += r"(?![\w+/.-])"
_BASE64_WORD = r"(?:(?<=\\n)|(?<![\w+/\\.-]))[A-Za-z0-9+/]{2,}={0,2}(?![\w+/=.:\](-])"
_NEAR = 600  # room for the prefixes of lines, and for other ranks' lines in between


def is_path(value: str) -> bool:
    return bool(compiled(_PATH).match(value))


def looks_generated(value: str, shortest: int = 1) -> bool:
    """Whether it has a run of letters and digits, at least so long, that is no word or number."""
    runs = compiled("[0-9A-Za-z]+").findall(value)
    is_ordinary = compiled(_ORDINARY).fullmatch
    odd = [len(run) for run in runs if not is_ordinary(run)]
    is_long = max(odd, default=0) >= shortest or sum(odd) >= 2 * shortest
    return is_long or bool(compiled(_UUID).search(value))


def find_random_words(text: str) -> Spans:
    """Finds long random words, other than hashes and the parts of a path."""
    done = 0
    for word in compiled(_LONG_WORD).finditer(text):
        if word.start() >= done and _is_random(word[0][:256]):
            further = compiled(_FURTHER_PARTS).match(text, word.end())
            done = (further or word).end()
            yield word.start(), done


def _is_random(word: str) -> bool:
    separators = sum(map(word.count, "+/_-"))
    if separators * 7 > len(word) or compiled(_NO_KEY).search(word):
        return False
    # Random text changes between capitals, small letters and digits every few characters.
    mean_piece = (len(word) - separators) / len(compiled(_PIECE).findall(word))
    if min(sum(map(str.isupper, word)), sum(map(str.islower, word))) * 6 >= len(word):
        return mean_piece < 2.9
    return mean_piece < 4 and bool(compiled(_BASE36).fullmatch(word))


def find_private_keys(text: str) -> Spans:
    """Finds the lines of a key, of which the text may hold only the middle or the end."""
    lines = [each for each in compiled(_KEY_LINE).finditer(text) if _is_key_line(each[0])]
    yield from (line.span() for line in lines)
    markers = compiled(_KEY_MARKER).finditer(text) if "PRIVATE KEY" in text else ()
    anchors = sorted(each.end() for each in (*lines, *markers))
    # The last line is too short to be known by itself.
    for word in compiled(_BASE64_WORD).finditer(text) if anchors else ():
        is_near = bisect(anchors, word.start() - _NEAR) < bisect(anchors, word.end() + _NEAR)
        if is_near and _is_end_of_a_key(word[0]):
            yield word.span()


def _is_key_line(word: str) -> bool:
    """OpenSSH's have long runs of A, and so are not random throughout."""
    return sum(map(str.isupper, word)) >= 14 and sum(map(str.islower, word)) >= 4


def _is_end_of_a_key(word: str) -> bool:
    if len(word) % 4 and len(word) < 40:
        return False
    is_mixed = word not in (word.lower(), word.upper()) and not is_path(word)
    return word.endswith("=") or (is_mixed and not compiled("(?:[A-Z][a-z]{3,})+").fullmatch(word))
