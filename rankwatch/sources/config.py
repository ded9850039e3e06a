"""Reads the settings file. A mistake in it is reported with its line and its fix."""

import contextlib
import marshal
import os
import re
import sys

from rankwatch.model.errors import BadRequest
from rankwatch.model.messages import listed, msg
from rankwatch.model.settings import RANGES, Settings
from rankwatch.sources.encoding import UNICODE, decode_text

DEFAULT_PATH = "/etc/rankwatch/config.toml"
_MAX_SIZE = 1 << 20
_STRING_OR_SPACE = re.compile(r"""(["'].*["'])|\xa0""")


def settings_path() -> str:
    return os.environ.get("RANKWATCH_CONFIG") or DEFAULT_PATH


def read_settings() -> Settings:
    path = settings_path()
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_SIZE)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.environ.get("RANKWATCH_CONFIG"):
            return Settings()
        raise BadRequest(
            msg("cannot read the settings in {path}: {reason}", path=path, reason=error.strerror)
        ) from None
    return parse_settings(content, path)


def read_settings_in_child() -> Settings:
    """Reads them in a fork, so that the parsers' 3 MB do not stay. No thread may be running."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writer, "wb") as pipe:
                marshal.dump(read_settings().to_dict(), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as result:
        data = result.read()
    with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
        os.waitpid(child, 0)
    # Reading them again raises the child's error here.
    return Settings.from_dict(marshal.loads(data)) if data else read_settings()


def parse_settings(content: bytes, path: str) -> Settings:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    # Bytes of another encoding do no harm in a comment. In a command they are refused, not guessed.
    lines = re.split(r"\r\n|\r|\n", decode_text(content, UNICODE))
    # Text from a web page has no-break spaces. Only those in a string can be meant.
    lines = [_STRING_OR_SPACE.sub(lambda found: found[1] or " ", line) for line in lines]
    try:
        values = tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        located = re.search(r"at line (\d+)", str(error))
        number = int(located[1]) if located else len(lines)
        problem = _syntax_problem(lines[number - 1], str(error))
        raise BadRequest(
            msg("{path} line {number}: {problem}", path=path, number=number, problem=problem)
        ) from None

    for key, value in values.items():
        if wrong := _value_problem(key, value):
            start = re.compile(rf"""[\s\["']*{re.escape(key)}["']?\s*[=.\]]""")
            number = next((at for at, line in enumerate(lines, 1) if start.match(line)), 1)
            raise BadRequest(
                msg("{path} line {number}: {problem}", path=path, number=number, problem=wrong)
            )
    return Settings.from_dict(values)


def _syntax_problem(line: str, error: str) -> str:
    word = re.search(r"\w+", line)
    key = word[0] if word else ""
    if key == "fleet_url" or "://" in line:  # it may hold a password
        line = f"{key} ..."
    if "overwrite" in error:
        return msg("{key} is set twice; remove one", key=key)
    fix = (
        _how_to_write(key)
        if key in vars(Settings())
        else msg("write key = value, and # before a comment")
    )
    return msg("cannot read {line}; {fix}", line=repr(line.strip()[:60]), fix=fix)


def _value_problem(key: str, value: object) -> str | None:
    defaults = vars(Settings())
    if key not in defaults:
        if isinstance(value, dict):
            return msg("sections are not allowed; remove [{key}] and keep its keys", key=key)
        from difflib import get_close_matches

        close = get_close_matches(key.lower(), defaults, n=1)
        if close:
            return msg(
                "unknown key {key}; did you mean {similar}?", key=repr(key), similar=close[0]
            )
        return msg("unknown key {key}; the keys are {keys}", key=repr(key), keys=listed(defaults))
    if key in RANGES:
        low, high = RANGES[key]
        is_number = type(value) in (int, type(defaults[key]))
        valid = is_number and isinstance(value, int | float) and low <= value <= high
    else:
        valid = type(value) is type(defaults[key]) and not re.search("[\0\ufffd]", str(value))
    if key == "metrics_file" and valid and value:
        valid = os.path.isabs(str(value)) and not str(value).endswith("/")
    if valid:
        return None
    if key == "fleet_url":  # it may hold a password
        return msg("{key} is not valid; {fix}", key=key, fix=_how_to_write(key))
    return msg(
        "{key} cannot be {value}; {fix}", key=key, value=f"{value!r:.60}", fix=_how_to_write(key)
    )


def _how_to_write(key: str) -> str:
    if key == "metrics_file":
        return msg(
            "write a file's full path in quotes, as in {key} = '/var/lib/metrics/rankwatch.prom'",
            key=key,
        )
    if key == "fleet_url":
        return msg(
            "write a URL in quotes, as in {key} = 'postgresql://db.example.org/rankwatch'", key=key
        )
    if key == "metrics_port":
        return msg(
            "write a whole number from 1 to 65535, or 0 for none, as in {key} = 9465", key=key
        )
    if isinstance(getattr(Settings(), key), str):
        return msg("write a command in quotes, as in {key} = '/usr/local/bin/page-me'", key=key)
    if key not in RANGES:
        return msg("write {key} = true or {key} = false", key=key)
    low, high = RANGES[key]
    return msg(
        "write a number from {low} to {high}, as in {key} = {default}",
        low=low,
        high=high,
        key=key,
        default=f"{getattr(Settings(), key):g}",
    )
