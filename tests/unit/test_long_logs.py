"""Logs longer than what is kept of them, with blocks made small."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.render.answer import render_answer
from rankwatch.sources.logs import reader
from support.logs import SAMPLES, explain, sample

BLOCK = 1 << 14
STEP = "step 40 loss 2.31 exit code 0, nobody died, no signal\n"
LINES = [line for each in sorted(SAMPLES.iterdir()) for line in sample(each.stem).splitlines()]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(reader, "BLOCK", BLOCK)


def steps(blocks):
    return STEP * (blocks * BLOCK // len(STEP))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", " "])
@pytest.mark.parametrize(("before", "after"), [(40, 0), (0, 40), (20, 20), (30, 14)])
def test_last_failure_is_found_wherever_it_is(tmp_path, before, after, line_end, encoding):
    text = sample("torchrun-1.13").replace("424", "111") + steps(before + 1)
    text += sample("torchrun-blames-bystander") + steps(after)
    root = explain(tmp_path, text.replace("\n", line_end).encode(encoding)).root_cause
    assert (root.pid, root.rank) == (4242, 1)


def test_line_that_two_blocks_share_is_found(tmp_path):
    line = sample("openmpi")
    for cut in range(0, len(line), 7):
        assert explain(tmp_path, "." * (BLOCK - cut) + line + steps(8)).root_cause.rank == 3


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(tmp_path):
    path = tmp_path / "job.log"
    path.write_text(steps(600).replace("\n", " "))
    reader.clean(b"imports the library of encodings")
    tracemalloc.start()
    try:
        reader.read_excerpt(str(path))
        assert tracemalloc.get_traced_memory()[1] < 60 * BLOCK
    finally:
        tracemalloc.stop()


@given(st.lists(st.sampled_from(LINES).map(str.encode) | st.binary(max_size=20), max_size=40))
def test_any_mixture_of_lines_gets_an_answer_or_none(tmp_path, lines):
    if report := explain(tmp_path, b"\n".join([b"start of the log", *lines])):
        assert render_answer(report).replace("\n", "").isprintable()
