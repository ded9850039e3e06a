"""Clients that stall or flood get a refusal, and other users are served."""

import contextlib
import json
import os
import socket
import threading

import pytest

import rankwatch
from rankwatch.client import protocol
from rankwatch.daemon.api import callers
from rankwatch.model.requests import AskStatus, ListJobs, Why

pytestmark = pytest.mark.usefixtures("ebpf")

OTHER_USER = 12345


@pytest.fixture
def connect(host):
    host.folder.chmod(0o755)
    with contextlib.ExitStack() as opened:

        def connect():
            channel = opened.enter_context(socket.socket(socket.AF_UNIX))
            channel.connect(str(host.socket))
            return channel

        yield connect


def receive(channel):
    size = protocol.body_size(channel.recv(4, socket.MSG_WAITALL), protocol.MAX_REPLY)
    return protocol.decode_reply(channel.recv(size, socket.MSG_WAITALL))


def jobs_of_another_user(host):
    """With the client's default timeout."""
    ask = (
        "import json, os, rankwatch; client = rankwatch.Client(); "
        f"os.setuid({OTHER_USER}); print(json.dumps([each.cause for each in client.jobs()]))"
    )
    return json.loads(host.run("python", "-c", ask).stdout)


def start_with_a_job_of_another_user(host):
    daemon = host.start_daemon()
    for rank in host.idle_ranks(2, user=OTHER_USER):
        rank.kill()
        rank.wait()
    return daemon


def test_connections_beyond_the_limit_are_refused_at_once(host, connect):
    start_with_a_job_of_another_user(host)
    held = [connect() for _ in range(callers.MAX_CONNECTIONS_OF_A_USER)]
    for channel in held:
        channel.sendall(protocol.encode_request(AskStatus())[:6])
    with pytest.raises(rankwatch.Unreachable, match="over 256 connections"):
        host.client.jobs()
    assert jobs_of_another_user(host) == ["killed_by_process"]


@pytest.mark.full
def test_stalled_connections_are_closed(host, connect):
    daemon = host.start_daemon()
    before = len(os.listdir(f"/proc/{daemon.pid}/fd"))
    silent, cut_short = connect(), connect()
    cut_short.sendall(protocol.encode_request(AskStatus())[:6])
    assert (silent.recv(1), cut_short.recv(1)) == (b"", b"")
    assert len(os.listdir(f"/proc/{daemon.pid}/fd")) <= before + 1


def test_flood_of_costly_requests_delays_only_its_sender(host, connect):
    start_with_a_job_of_another_user(host)
    request = protocol.encode_request(Why(host.idle_ranks(200)[0].pid))
    host.client.jobs()
    channels, answered = [connect() for _ in range(200)], []

    def read_replies(channel):
        with contextlib.suppress(rankwatch.RankwatchError, OSError):
            while True:
                answered.append(bool(receive(channel)))

    readers = [threading.Thread(target=read_replies, args=[each]) for each in channels]
    for channel, reader in zip(channels, readers, strict=True):
        channel.sendall(request * 100)
        reader.start()
    assert jobs_of_another_user(host) == ["killed_by_process"]
    assert len(answered) < len(channels)
    for channel in channels:
        channel.shutdown(socket.SHUT_RDWR)
    for reader in readers:
        reader.join()


@pytest.mark.full
def test_replies_that_are_not_read_do_not_pile_up(host, connect):
    start_with_a_job_of_another_user(host)
    request = protocol.encode_request(Why(host.idle_ranks(500)[0].pid))
    with pytest.raises(rankwatch.Unreachable, match="not reading their replies"):
        for _ in range(callers.MAX_CONNECTIONS_OF_A_USER):
            channel = connect()
            channel.sendall(request)
            if int.from_bytes(channel.recv(4, socket.MSG_PEEK), "big") < 1000:
                receive(channel)
    assert jobs_of_another_user(host) == ["killed_by_process"]
    assert host.client.status().refused_requests == 1


def test_caller_that_closes_its_writing_half_gets_its_answer(host, connect):
    host.start_daemon()
    channel = connect()
    channel.sendall(protocol.encode_request(ListJobs()))
    channel.shutdown(socket.SHUT_WR)
    assert receive(channel) == []
