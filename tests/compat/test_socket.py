"""Today's clients with a release's daemon, and a release's clients with today's daemon."""

import asyncio
import socket

import msgpack
import pytest

import rankwatch
from compat.recorded_daemon import receive, recorded_daemon, send
from compat.recordings import differences
from rankwatch.client import protocol
from rankwatch.model.record import from_plain, to_plain
from rankwatch.model.requests import Watching


def call_blocking(address, method, arguments):
    result = getattr(rankwatch.Client(address), method)(**arguments)
    return next(result) if method == "events" else result


def call_asynchronously(address, method, arguments):
    async def call():
        result = getattr(rankwatch.AsyncClient(address), method)(**arguments)
        return await (anext(result) if method == "events" else result)

    return asyncio.run(call())


def returned_by(method, result):
    if method == "events":
        return result["events"][0]
    return result["job"] if method == "register" else result


@pytest.mark.parametrize("call", [call_blocking, call_asynchronously])
def test_client_asks_the_same_and_reads_the_replies(release, call):
    for recorded in release.load("socket/calls.json.gz"):
        method, arguments, reply = recorded["method"], recorded["arguments"], recorded["reply"]
        with recorded_daemon(reply) as (address, requests):
            if recorded["raised"]:
                with pytest.raises(getattr(rankwatch, recorded["raised"])) as raised:
                    call(address, method, arguments)
                assert str(raised.value) == reply["error"]["message"]
            else:
                result = to_plain(call(address, method, arguments))
                assert differences(returned_by(method, reply["result"]), result) == [], method
        # The asynchronous client also says when it was called, which a cursor overrules.
        assert differences([recorded["request"]], requests, {"wait", "since"}) == []


def test_daemon_gives_the_same_replies(release, daemon):
    with socket.socket(socket.AF_UNIX) as channel, channel.makefile("rwb") as stream:
        channel.connect(str(daemon / "socket"))
        for recorded in release.load("socket/from-the-store.json.gz"):
            send(stream, recorded["request"])
            reply = receive(stream)
            varying = {"made", "made_by", "holds", "verdict", "message"}
            if recorded["method"] == "events":  # the page's cursor names the daemon's own start
                recorded["reply"]["result"]["cursor"] = reply["result"]["cursor"]
            assert differences(recorded["reply"], reply, varying) == [], recorded["request"]


def test_every_request_is_understood(release):
    exchanges = release.load("socket/calls.json.gz") + release.load("socket/run.json.gz")
    requests = [exchange["request"] for exchange in exchanges]
    assert {request["op"] for request in requests} == set(
        release.load("interface.json.gz")["requests"]
    )
    for request in requests:
        understood = protocol.decode_request(msgpack.packb(request))
        assert differences(request, msgpack.unpackb(protocol.encode_request(understood)[4:])) == []


def test_run_reads_the_replies(release):
    results = {
        exchange["request"]["op"]: exchange["reply"]["result"]
        for exchange in release.load("socket/run.json.gz")
        if "reply" in exchange
    }
    for op, kind in (("watch", Watching), ("finish", rankwatch.Report)):
        assert differences(results[op], from_plain(kind, results[op]).to_dict()) == []
