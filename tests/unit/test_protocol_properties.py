"""Whatever arrives on the socket is a well-typed request or a one-line refusal."""

import msgpack
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.client import protocol
from rankwatch.model.errors import BadRequest, RankwatchError
from rankwatch.model.feed import Position
from rankwatch.model.requests import OPERATIONS
from support.strategies import PLAIN, damaged, requests


def decoded_or_refused(body):
    try:
        request = protocol.decode_request(body)
    except BadRequest as refusal:
        assert str(refusal).isprintable()
        assert len(str(refusal)) < 250
        return
    for name, kind in request._types.items():
        assert isinstance(getattr(request, name), list if name == "command" else kind)


def body_of(request):
    return protocol.encode_request(request)[protocol.HEADER_SIZE :]


@given(requests())
def test_request_arrives_as_it_was_sent(request_sent):
    assert protocol.decode_request(body_of(request_sent)) == request_sent


@given(st.binary() | damaged(requests().map(body_of)))
def test_any_bytes(body):
    decoded_or_refused(body)


@given(st.sampled_from(list(OPERATIONS)), st.data())
def test_any_values_in_the_known_fields(operation, data):
    fields = st.fixed_dictionaries({}, optional=dict.fromkeys(OPERATIONS[operation]._types, PLAIN))
    decoded_or_refused(msgpack.packb({"version": 1, "op": operation, **data.draw(fields)}))


@given(
    st.binary() | st.dictionaries(st.sampled_from(["result", "error"]), PLAIN).map(msgpack.packb)
)
def test_any_reply_is_a_result_or_a_typed_error(body):
    try:
        result = protocol.decode_reply(body)
    except RankwatchError as error:
        assert error.exit_status in (1, 2, 3)
    else:
        assert repr(result) == repr(msgpack.unpackb(body).get("result"))


@given(st.text() | st.from_regex(r"[-+ ]?\d{1,30}-[-_\d]{1,30}", fullmatch=True))
def test_any_cursor_fits_the_store_or_is_refused(cursor):
    try:
        position = Position.of_cursor(cursor)
    except BadRequest as refusal:
        assert str(refusal).isprintable()
    else:
        assert Position.of_cursor(position.cursor) == position
        assert all(0 <= each < 1 << 63 for each in position)
