"""Bad input gets one clear line and the documented status, and hostile text stays text."""

import os
import signal
import socket
import sqlite3

import msgpack
import pytest

from rankwatch.client import protocol
from rankwatch.render.layout import columns


def assert_one_line(host, arguments, status, text, **options):
    result = host.run("rankwatch", *arguments, check=False, **options)
    assert (result.returncode, result.stderr.count("\n")) == (status, 1), result.stderr
    assert result.stderr.startswith("rankwatch: ")
    assert text in result.stderr
    return result


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "COMMAND"),
        (["whyy"], "invalid choice"),
        (["run"], "no command to run"),
        (["run", "--"], "no command to run"),
        (["why", "abc"], "not a positive whole number"),
        (["why", "-9"], "not a positive whole number"),
        (["why", "9" * 30], "not a positive whole number"),
        (["bundle", "-o", "4242"], "rankwatch bundle 4242 -o"),
        (["why", "1", "--job", "abcd"], "not allowed with"),
    ],
)
def test_bad_usage(host, arguments, text):
    assert_one_line(host, arguments, 2, text)


def test_output_that_cannot_be_written(host):
    result = host.run("sh", "-c", "rankwatch completion bash >/dev/full", check=False)
    assert result.returncode == 2
    assert result.stderr == "rankwatch: cannot write the output: No space left on device\n"


@pytest.mark.parametrize("command", ["why", "ps", "jobs"])
def test_no_daemon_and_no_store(host, command):
    assert_one_line(host, [command], 3, f"no daemon is listening on {host.socket}")


@pytest.mark.parametrize("with_daemon", [True, False])
def test_unknown_subject(host, with_daemon):
    host.start_daemon() if with_daemon else host.run("rankwatch", "run", "--", "true")
    assert_one_line(host, ["why", 4_000_000], 1, "no record of pid 4000000")
    assert_one_line(host, ["why", 10**17], 1, "no record of pid")
    assert_one_line(host, ["why", "--job", "%'\x1b"], 1, r"no record of job '%'\x1b'")
    assert_one_line(host, ["why", "--job", b"\xff"], 1, "no record of job")
    assert_one_line(host, ["why"], 1, "no failed job")


def test_command_that_cannot_run(host):
    assert_one_line(host, ["run", "--", "no-such-program"], 127, "command not found")
    assert_one_line(host, ["run", "--", "/etc/passwd"], 126, "Permission denied")


def test_unwritable_state_folder(host):
    host.state.write_text("a file, not a folder")
    assert_one_line(host, ["daemon", "--under", os.getpid()], 3, str(host.state))
    assert_one_line(host, ["why"], 3, str(host.state))
    assert assert_one_line(host, ["run", "--", "echo", "ran"], 0, str(host.state)).stdout == "ran\n"
    assert host.report(host.watch("false"))["root_cause"]["cause"] == "exit_status"


def test_bad_settings_stop_the_daemon_but_no_job(host):
    (host.folder / "config.toml").write_text("\nplacment = false\n")
    settings = {"env": {"RANKWATCH_CONFIG": "config.toml"}}
    assert_one_line(host, ["daemon", "--under", os.getpid()], 2, "line 2: unknown key", **settings)
    assert_one_line(host, ["run", "--", "true"], 0, "did you mean placement?", **settings)


def test_unwritable_report(host):
    arguments = ["run", "--report", host.folder, "--", "echo", "ran"]
    assert assert_one_line(host, arguments, 0, "it is a folder").stdout == "ran\n"


def test_newer_or_foreign_store_is_refused_and_left_alone(host):
    host.run("rankwatch", "run", "--", "true")
    file = host.state / "rankwatch.db"
    with sqlite3.connect(file) as database:
        database.execute("PRAGMA user_version = 99")
    before = file.read_bytes()
    for command in (["jobs"], ["daemon", "--under", os.getpid()]):
        assert_one_line(host, command, 3, "upgrade rankwatch")
    assert_one_line(host, ["run", "--", "true"], 0, "upgrade rankwatch")
    assert file.read_bytes() == before
    with sqlite3.connect(file) as database:
        database.execute("PRAGMA application_id = 7")
    assert_one_line(host, ["daemon", "--under", os.getpid()], 3, "another program's")
    assert not list(host.state.glob("*damaged*"))


def test_daemon_refuses_a_second_of_its_kind_and_a_missing_tree(host):
    host.start_daemon()
    assert_one_line(host, ["daemon", "--under", os.getpid()], 3, "another daemon")
    assert_one_line(host, ["daemon", "--under", 4_999_999], 1, "no process 4999999")
    assert host.ask("jobs") == []


def framed(message):
    body = message if isinstance(message, bytes) else msgpack.packb(message)
    return len(body).to_bytes(4, "big") + body


BAD_MESSAGES = [
    (b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
    (b"\xff" * 4, "over the limit"),
    (framed(b""), "not valid msgpack"),
    (framed(b"\xc1"), "not valid msgpack"),
    (framed(b"\x91" * 60_000), "not valid msgpack"),
    (framed(b"\xdd\xff\xff\xff\xff"), "not valid msgpack"),
    (framed([1]), "not a msgpack map"),
    (framed({"version": 9, "op": "why"}), "protocol version 1"),
    (framed({"version": 1, "op": ["why"]}), "unknown op"),
    (framed({"version": 1, "op": "why", "pid": "1"}), "pid: expected int"),
    (framed({"version": 1, "op": "jobs", "limit": -1}), "limit must be"),
    (framed({"version": 1, "op": "finish"}), "only after"),
    (framed({"version": 1, "op": "watch", "pid": 1, "command": []}), "not a child"),
]


def test_daemon_answers_bad_messages_and_carries_on(host):
    daemon = host.start_daemon()
    for message, text in BAD_MESSAGES:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.connect(str(host.socket))
            channel.sendall(message)
            size = protocol.body_size(channel.recv(4), protocol.MAX_REPLY)
            error = msgpack.unpackb(channel.recv(size, socket.MSG_WAITALL))["error"]
        assert (error["code"], text in error["message"]) == ("bad_request", True), error
    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.connect(str(host.socket))
        stalled.sendall(framed(b"cut short")[:6])
        assert host.ask("jobs") == []
    daemon.process.terminate()
    assert (daemon.wait(), daemon.process.stdout.read()) == (0, b"")


@pytest.mark.usefixtures("ebpf")
def test_hostile_names_are_shown_as_harmless_text(host):
    hostile = "训练".encode() + b"\x1b[2J\xff\n" + "\u202e\u009b{0}".encode()
    os.symlink("/bin/sh", os.fsencode(host.folder) + b"/" + hostile)
    job = host.watch(*host.toy_job(hostile * 9))
    victim = job.ready()[1]
    host.run(b"./" + hostile, "-c", f"kill -{signal.SIGKILL} {victim}", hostile * 9)
    job.wait()

    answer = host.run("rankwatch", "why").stdout
    assert r"训练\x1b[2J\xff\n" in answer
    assert max(map(columns, answer.splitlines())) <= 80
    in_ascii = host.run("rankwatch", "why", env={"PYTHONIOENCODING": "ascii"}).stdout
    others = [host.run("rankwatch", *each).stdout for each in (["jobs"], ["why", "--json"])]
    for text in (answer, job.stderr, in_ascii, *others):
        assert text.replace("\n", "").isprintable()
