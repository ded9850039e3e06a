"""The clients: waiting for a verdict, the stream of events, and the wire under them."""

import asyncio
import inspect
import itertools
import os
import signal
import socket
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

import rankwatch
from rankwatch.client.locate import engine_address
from rankwatch.sources import proc
from support.machine import CHECKOUT
from support.requirements import unavailable

NOBODY = 65534
CALLS = [
    lambda client: client.why(1),
    lambda client: client.why(1, wait=True),
    lambda client: client.jobs(),
    lambda client: client.ranks(),
    lambda client: client.recent_events(),
    lambda client: client.stacks(),
    lambda client: client.register(1, 0, 1),
]


@pytest.fixture
def client(host):
    return rankwatch.Client(host.socket)


def kill_a_job(host):
    """Returns the victim's pid once the job has ended."""
    job = host.start(*host.toy_job())
    victim = job.ready()[1]
    os.kill(victim, signal.SIGKILL)
    job.wait()
    return victim


def stop(daemon):
    daemon.process.terminate()
    assert daemon.wait() == 0


def pids_of(events, count=None):
    return [each.pid for each in itertools.islice(events, count)]


def test_both_clients_have_the_same_methods_and_only_one_needs_asyncio(host):
    def methods(kind):
        public = [name for name in vars(kind) if not name.startswith("_")]
        return {name: inspect.signature(getattr(kind, name)).parameters for name in public}

    assert methods(rankwatch.AsyncClient) == methods(rankwatch.Client)
    assert all(hasattr(rankwatch, name) for name in rankwatch.__all__)
    loaded = host.run("python", "-c", "import sys, rankwatch; print(*sys.modules)").stdout.split()
    assert {"asyncio", "dataclasses", "sqlite3", "rankwatch.daemon"}.isdisjoint(loaded)


def test_missing_daemon_is_one_error_from_every_method(host, client):
    for call in [*CALLS, lambda client: client.events(), lambda client: client.events("0-0")]:
        with pytest.raises(rankwatch.NoDaemon, match=f"listening on {host.socket}"):
            call(client)

    async def try_all():
        for call in [*CALLS, lambda client: anext(client.events())]:
            with pytest.raises(rankwatch.NoDaemon):
                await call(rankwatch.AsyncClient(host.socket))

    asyncio.run(try_all())


def test_bad_arguments_are_named(host, client):
    host.start_daemon()
    for call, text in [
        (lambda: client.why(wait=1), "either a pid or a job"),
        (lambda: client.why(1, wait=-1), "wait must be a number of seconds"),
        (lambda: client.why(1, wait=float("nan")), "wait must be a number of seconds"),
        (lambda: client.events("yesterday"), "'yesterday' is not a cursor"),
        (lambda: client.events("f" * 99 + "-0"), "is not a cursor"),
        (lambda: client.events(pid=0), "cannot be a pid"),
        (lambda: client.events(job=""), "cannot be the id of a job"),
        (lambda: client.events(timeout="1"), "timeout must be"),
    ]:
        with pytest.raises(rankwatch.BadRequest, match=text):
            call()
    with pytest.raises(rankwatch.NotFound, match="no record of pid"):
        client.why(4_000_000, wait=True)
    with pytest.raises(rankwatch.NotFound, match="can register"):
        client.why(host.start("sleep", 600).pid, wait=0.01)


@pytest.mark.usefixtures("ebpf")
def test_why_waits_for_the_end_also_across_a_restart(host, client):
    daemon = host.start_daemon()
    job = host.start(*host.toy_job("--wait-to-be-stopped"), env={"NO_TEARDOWN": "1"})
    pids = job.ready()
    so_far = client.why(pids[1], wait=0.05)
    assert (so_far.finding(so_far.subject).cause, so_far.retry_can_help) == ("running", None)

    async def ask_and_kill():
        other = rankwatch.AsyncClient(host.socket)
        asked = asyncio.create_task(other.why(pids[1], wait=True))
        await asyncio.sleep(0)  # it has connected
        await other.jobs()
        stop(daemon)
        host.start_daemon()
        os.kill(pids[1], signal.SIGKILL)
        return await asked

    report = asyncio.run(ask_and_kill())
    assert (report.root_cause.pid, report.final) == (pids[1], False)
    assert (report.retry_can_help, report.avoid_node) == (True, False)
    assert client.why(job=report.job.id, wait=True).root_cause.id == report.root_cause.id


@pytest.mark.usefixtures("ebpf")
def test_why_waits_for_the_exception_of_a_peer_that_is_still_leaving(host, client):
    host.start_daemon()
    job = host.start(*host.toy_job("clean_up_and_raise"), env={"NO_TEARDOWN": "1"})
    pids = job.ready()
    os.kill(pids[1], signal.SIGUSR1)
    host.await_exit(pids[0])
    with ThreadPoolExecutor() as pool:
        settled = pool.submit(client.why, pids[0], wait=True)
        assert client.why(pids[0], wait=0.5).root_cause.pid == pids[0]
        os.kill(pids[1], signal.SIGUSR2)
        root = settled.result().root_cause
    assert (root.cause, root.pid) == ("python_exception", pids[1])


@pytest.mark.usefixtures("ebpf")
def test_stream_begins_at_the_call_and_resumes_across_restarts(host, client):
    daemon = host.start_daemon()
    before = kill_a_job(host)
    stream = client.events()
    later = rankwatch.AsyncClient(host.socket).events()
    first, second = kill_a_job(host), kill_a_job(host)
    event = next(stream)
    assert (event.kind, event.pid, event.host) == ("death", first, socket.gethostname())
    stop(daemon)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(pids_of, stream, 2)
        host.start_daemon()
        third = kill_a_job(host)
        assert rest.result() == [second, third]

    async def read_later():
        return [(await anext(later)).pid for _ in range(3)]

    assert asyncio.run(read_later()) == [first, second, third]
    assert pids_of(client.events(event.cursor, timeout=0)) == [second, third]
    assert pids_of(client.events(stream.cursor, timeout=0)) == []
    assert pids_of(client.events("0-0", timeout=0)) == [before, first, second, third]
    assert pids_of(client.events("0-0", job=event.job, timeout=0)) == [first]
    assert pids_of(client.events("0-0", pid=second, timeout=0)) == [second]
    assert client.recent_events()[1].cursor == event.cursor


@pytest.mark.usefixtures("ebpf")
def test_stream_goes_on_while_the_store_is_locked(host, client):
    daemon = host.start_daemon()
    stream = client.events()
    start = stream.cursor
    lock = sqlite3.connect(host.state / "rankwatch.db", isolation_level=None)
    lock.execute("BEGIN EXCLUSIVE")
    victims = [kill_a_job(host), kill_a_job(host)]
    assert pids_of(stream, 2) == victims
    lock.close()
    stop(daemon)
    host.start_daemon()
    assert pids_of(client.events(start, timeout=0)) == victims


@pytest.mark.usefixtures("ebpf")
@pytest.mark.full
def test_stall_event_is_enough_to_end_a_job_that_hangs(host, client):
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    host.start_daemon()
    stream = client.events()
    job = host.start(*host.toy_job("fill_pipe", program="hanging"))
    pids = job.ready()
    event = next(each for each in stream if each.cause == "hang_blocked")
    assert (event.kind, event.launcher_pid) == ("stall", job.pid)
    assert (sorted(event.rank_pids), event.retry_can_help) == (sorted(pids.values()), True)
    os.kill(event.launcher_pid, signal.SIGTERM)
    death = next(each for each in stream if each.kind == "death")
    assert (death.job, death.cause) == (event.job, "hang_blocked")


def as_nobody(host, code, **options):
    """The interpreter and the checkout may be closed to that user, so it changes late."""
    if os.geteuid():
        unavailable("another user needs root")
    script = f"import os, socket, sys, rankwatch\nos.setuid({NOBODY})\n{code}"
    return host.start("python", "-c", script, **options)


@pytest.mark.usefixtures("ebpf")
def test_another_user_gets_none_of_our_events(host, client):
    host.start_daemon()
    stream = client.events()
    kill_a_job(host)
    next(stream)
    host.folder.chmod(0o711)
    reader = as_nobody(host, "print(list(rankwatch.Client().events('0-0', timeout=0)))")
    assert reader.read_line() == "[]\n"


UNDER_RUN = """
import os, subprocess, sys, rankwatch
client = rankwatch.Client()
stream = client.events(pid=os.getpid())
child = subprocess.Popen(["sleep", "600"])
client.register(child.pid, 0, 1)
child.kill()
event = next(stream)
print(event.kind, event.pid == child.pid, event.launcher_pid == os.getpid(), flush=True)
sys.stdin.read()
"""


def test_run_serves_its_own_job_with_no_daemon_and_no_store(host):
    host.state.write_text("not a folder")
    script = ["sh", "-c", '"$@"; exit', "sh", "python", "-c", UNDER_RUN]
    job = host.watch(*script, tier="procfs", stdin=subprocess.PIPE)
    assert job.read_line() == "death True True\n"

    address = engine_address(*proc.stat(job.pid).key)
    assert len(rankwatch.Client(address).ranks()) >= 1
    code = f"try: rankwatch.Client({address!r}).jobs()\nexcept rankwatch.Unreachable: print('shut')"
    assert as_nobody(host, code).read_line() == "shut\n"
    job.process.stdin.close()
    assert job.wait() == 0


def test_engine_of_another_user_is_not_believed(host):
    address = engine_address(*proc.stat(os.getpid()).key)
    code = f"s = socket.socket(socket.AF_UNIX); s.bind({address!r}); s.listen(); print(flush=True)"
    as_nobody(host, f"{code}; input()", stdin=subprocess.PIPE).read_line()
    asked = host.run("python", "-c", "import rankwatch; rankwatch.Client().jobs()", check=False)
    assert "NoDaemon: no daemon is listening" in asked.stderr


def send(channel, **request):
    body = msgpack.packb({"version": 1, **request})
    channel.sendall(len(body).to_bytes(4, "big") + body)


def receive(channel):
    size = int.from_bytes(channel.recv(4, socket.MSG_WAITALL), "big")
    return msgpack.unpackb(channel.recv(size, socket.MSG_WAITALL))


def connect(host):
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(str(host.socket))
    return channel


def test_the_wire_protocol_with_msgpack_alone(host):
    host.start_daemon()
    child = host.start("sleep", 600)
    with connect(host) as channel:

        def ask(**request):
            send(channel, **request)
            return receive(channel)

        now = ask(op="follow")["result"]
        job = ask(op="register", pid=child.pid, rank=1, world_size=2, more="ignored")["result"]
        assert [each["rank"] for each in ask(op="ranks")["result"]] == [None, 1]
        child.process.terminate()
        report = ask(op="why", pid=child.pid, wait=60)["result"]
        assert (report["job"]["id"], report["root_cause"]["signal"]) == (job["job"], "SIGTERM")
        assert [each["id"] for each in ask(op="jobs", limit=1)["result"]] == [job["job"]]
        assert ask(op="why", job="0000")["error"]["code"] == "not_found"
        assert ask(op="follow", wait=1e9)["error"]["code"] == "bad_request"
        send(channel, op="follow", after=now["cursor"], wait=60)
        channel.shutdown(socket.SHUT_WR)
        page = receive(channel)["result"]
    (event,) = page["events"]
    assert (now["events"], event["pid"], event["cursor"]) == ([], child.pid, page["cursor"])


def test_readers_that_give_up_do_not_use_up_the_connections(host, client):
    daemon = host.start_daemon()
    for _ in range(300):
        with connect(host) as channel:
            send(channel, op="follow", wait=3600)
            client.ranks()
    stop(daemon)
    assert daemon.process.stdout.read() == b""


def test_the_manual_has_every_op():
    manual = (CHECKOUT / "docs/protocol.md").read_text()
    for name, request in rankwatch.model.requests.OPERATIONS.items():
        (row,) = [each for each in manual.splitlines() if each.startswith(f"| `{name}` |")]
        assert [each for each in request._types if f"`{each}`" not in row] == []


@pytest.mark.usefixtures("ebpf")
@pytest.mark.full
def test_elastic_launcher_adds_the_verdict_to_its_error(host):
    example = CHECKOUT / "examples/elastic_launcher.py"
    job = host.watch("python", example, *host.torchrun("--exit-at-once")[1:])
    victim = job.ready()[1]
    os.kill(victim, signal.SIGKILL)
    assert job.wait() == 1
    error = job.stderr.partition("ChildFailedError")[2].partition("--- rankwatch ---")[0]
    print(error)
    assert f"rankwatch (killed_by_process, observed): Rank 1 (pid {victim}) was killed" in error
    assert "A retry can help: yes." in error
