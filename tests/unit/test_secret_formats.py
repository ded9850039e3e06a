"""Secrets that no name gives away. All are made up here, so that no scanner trips on this file."""

import base64
import random
import re
import string
import textwrap

import pytest

from rankwatch.model.masking import MASK, mask_command, mask_text
from rankwatch.model.secrets.formats import TOKENS
from rankwatch.sources.output import Mark, Tail, describe_output
from rankwatch.sources.streams.transcribing import transcribe
from support.logs import SAMPLES

ALNUM, HEX = string.ascii_letters + string.digits, "0123456789abcdef"
BEGIN, END = (f"-----{word} PRIVATE KEY-----" for word in ("BEGIN", "END"))


def made_up(characters, length, seed=0):
    return "".join(random.Random(seed).choices(characters, k=length))


def key_lines(width, seed):
    data = random.Random(seed).randbytes(400 + seed)
    return textwrap.wrap(base64.b64encode(data).decode(), width)


def assert_gone(lines, kept):
    assert [line for line in lines if len(line) > 8 and line[2:10] in kept] == []


@pytest.mark.parametrize(("prefixes", "characters", "least"), TOKENS)
def test_token_with_a_known_prefix(prefixes, characters, least):
    allowed = re.findall(characters, ALNUM)
    for seed, prefix in enumerate(prefixes.split()):
        assert mask_text(f"got {prefix}{made_up(allowed, least, seed)} here") == f"got {MASK} here"


@pytest.mark.parametrize(
    ("prefix", "characters", "length"),
    [
        ("nvapi-", ALNUM + "_-", 64),
        ("gsk_", ALNUM, 52),
        ("r8_", ALNUM, 37),
        ("", ALNUM + "+/", 40),
        ("bkua_", string.ascii_lowercase + string.digits, 40),
    ],
)
def test_most_tokens_of_an_unlisted_format(prefix, characters, length):
    tokens = [prefix + made_up(characters, length, seed) for seed in range(200)]
    assert sum(mask_text(token) == MASK for token in tokens) >= 170


def test_hash_is_masked_only_under_a_name():
    digits = made_up(HEX, 40)
    assert mask_text(f"at {digits}, wandb key {digits}") == f"at {digits}, wandb key {MASK}"


@pytest.mark.parametrize("width", [64, 70, 76])
@pytest.mark.parametrize("prefix", ["", "    ", "[rank0]: ", "3: ", "2025-01-02 03:04:05 INFO "])
@pytest.mark.parametrize(
    "part",
    [slice(None), slice(4), slice(3, 6), slice(-4, None), slice(-2, None)],
    ids=["whole", "head", "middle", "tail", "last line"],
)
def test_private_key_in_output(width, prefix, part):
    for seed in range(0, 60, 7):
        key = key_lines(width, seed)
        lines = [*[BEGIN, *key, END][part], "ValueError: bad key", "Killed"]
        data = "".join(f"{prefix}{line}\n" for line in lines).encode()
        tail = Tail(data, [Mark(0, 1, "over")], cut=False)
        for kept in (repr(describe_output(None, tail)), repr(transcribe(tail))):
            assert_gone(key, kept)
            assert "ValueError: bad key" in kept and "Killed" in kept


@pytest.mark.parametrize("separator", ["\n", "\\n", " "])
def test_private_key_in_one_argument(separator):
    for seed in range(50):
        key = key_lines(64, seed)
        assert_gone(key, mask_command(["train.py", separator.join([BEGIN, *key, END])])[1])


def test_real_logs_lose_only_their_secrets():
    lines = [line for log in SAMPLES.glob("*.log") for line in log.read_text().splitlines()]
    assert len(lines) > 300
    assert [line for line in lines if mask_text(line) != line and "opensesame" not in line] == []
