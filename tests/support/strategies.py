"""Inputs for property tests."""

from hypothesis import strategies as st

from rankwatch.model.clusters import Pod, PodEnding, Workload
from rankwatch.model.requests import OPERATIONS

INTEGERS = st.integers(-3, 70) | st.integers(-(1 << 63), (1 << 64) - 1)
TEXT = st.text(max_size=20) | st.sampled_from(["0-0", "a" * 12, "\0", "%", "9" * 30 + "-1"])
PLAIN = st.recursive(
    st.none() | st.booleans() | INTEGERS | st.floats() | TEXT | st.binary(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
_BY_TYPE = {
    bool: st.booleans(),
    int: INTEGERS,
    int | None: st.none() | INTEGERS,
    str: TEXT,
    str | None: st.none() | TEXT,
    Pod: st.builds(Pod, TEXT, TEXT, TEXT),
    Workload | None: st.none() | st.builds(Workload, TEXT, TEXT),
    PodEnding | None: st.none() | st.builds(PodEnding, TEXT, TEXT),
    float: st.sampled_from([0.0, 0.001, -1.0, 1e300]),
    list[str]: st.lists(TEXT, max_size=3),
}
_NOISE = st.binary(max_size=6) | st.sampled_from(
    [b"\n", b"\r", b"\0", b"\xff", b"\x1b[2J", b"-", b"9" * 25, b"9" * 5000, "٣²\u2028".encode()]
)


def requests():
    return st.one_of(
        st.builds(kind, **{name: _BY_TYPE[each] for name, each in kind._types.items()})
        for kind in OPERATIONS.values()
    )


@st.composite
def damaged(draw, originals):
    """Real input with a few parts cut out, replaced or repeated, which gets deep into a parser."""
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(1, 4))):
        digits = [at for at, byte in enumerate(data) if 48 <= byte <= 57]
        start = draw(st.integers(0, len(data)) | st.sampled_from(digits or [0]))
        end = start + draw(st.sampled_from([0, 1, 1, 4, 80, 2000]))
        data[start:end] = draw(_NOISE | st.just(bytes(data[start:end]) * 2))
    return bytes(data)
