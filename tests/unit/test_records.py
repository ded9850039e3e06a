import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.model.record import Malformed
from rankwatch.model.report import Ancestor, Sender
from rankwatch.render.layout import WIDTH, columns, wrap


def test_round_trip_ignores_newer_keys_and_fills_in_defaults():
    sender = Sender(1, 0, "root", "kill", ancestors=[Ancestor(None, "sh")])
    assert Sender.from_dict(sender.to_dict() | {"newer": 1}) == sender
    assert Sender.from_dict({"pid": 1, "uid": 0, "user": None, "comm": None}).ancestors == []


def test_wrong_type_names_its_field():
    with pytest.raises(Malformed, match="ancestors: pid: expected int, not str"):
        Sender.from_dict(Sender(1, 0, None, None).to_dict() | {"ancestors": [{"pid": "1"}]})


@given(st.text(max_size=400))
def test_any_text_wraps_into_harmless_lines(text):
    assert all(line.isprintable() and columns(line) <= WIDTH for line in wrap(text, "  Label  "))


def test_client_loads_nothing_heavy():
    program = (
        "import sys; before = set(sys.modules); import rankwatch; print(*set(sys.modules) - before)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "rankwatch.client" in loaded
    assert not loaded & {"asyncio", "ctypes", "dataclasses", "sqlite3", "typing", "uvloop"}
