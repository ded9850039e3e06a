"""Whatever fails while `run` sets itself up, the command runs once, as it would have."""

import os
import signal
import subprocess

import pytest

# It shows what it has inherited, any child that it did not start, and that it has its streams.
COMMAND = [
    "sh",
    "-c",
    "read children < /proc/$$/task/$$/children; echo children: $children;"
    "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; env | sort;"
    "echo ran >> runs; cat; echo its own >&2; exit 7",
]
PRELUDE = """
import errno, os, socket, subprocess, sys, threading
def fail(*_, **__): raise OSError(errno.EMFILE, "injected")
def crash(*_, **__): raise AttributeError("injected")
def breaking(word, popen=subprocess.Popen):
    return lambda argv, **options: crash() if word in argv[-1] else popen(argv, **options)
"""
NOT_WATCHED = "rankwatch: cannot watch this job, but it still runs: "
NO_COPIER = "rankwatch: cannot watch this job's stderr for exceptions: "
COPYING = "from rankwatch.cli.run import copying; copying."
FAULTS = {
    "import of msgpack": ("sys.modules['msgpack'] = None", NOT_WATCHED),
    "import of sqlite3": ("sys.modules['sqlite3'] = None", NOT_WATCHED),
    "socket pair": ("socket.socketpair = fail", NOT_WATCHED),
    "fork": ("os.fork = fail", NOT_WATCHED),
    "held child": ("socket.recv_fds = crash", NOT_WATCHED),
    "start of the engine": ("subprocess.Popen = breaking('embedded')", NOT_WATCHED),
    "engine that exits": ("sys.executable = '/bin/false'", NOT_WATCHED),
    "relay": ("subprocess.Popen = breaking('cat')", NOT_WATCHED),
    "release": ("socket.send_fds = fail", NOT_WATCHED),
    "copier's ring": ("os.memfd_create = crash", NO_COPIER),
    "copier that exits": (f"{COPYING}_SCRIPT = 'exit'", NO_COPIER),
    "thread of --on-event": ("threading.Thread.start = crash", "rankwatch: --on-event will get no"),
    "report": (
        "from rankwatch.cli.run import watcher; watcher.Watcher.finish = crash",
        "rankwatch: cannot report on this job: ",
    ),
}


def broken_run(fault, *options):
    program = f"{PRELUDE}\n{fault}\nfrom rankwatch.cli import main\nsys.exit(main())"
    return ["python", "-c", program, "run", "--tier", "procfs", *options, "--"]


def outcome(host, *wrapper, setting="trap '' HUP"):
    """The command's status, output and number of runs; and rankwatch's lines about itself."""
    script = f'echo input | ({setting}; exec "$@")'
    job = host.start("sh", "-c", script, "sh", *wrapper, *COMMAND, stderr=subprocess.PIPE)
    output, errors = (stream.decode() for stream in job.process.communicate())
    runs = (host.folder / "runs").read_text().count("ran")
    (host.folder / "runs").unlink()
    lines = errors.partition("--- rankwatch ---")[0].splitlines()
    said = [line for line in lines if line.startswith("rankwatch: ") and " tier cannot" not in line]
    assert "Traceback" not in errors
    return (job.wait(), output, "its own" in lines, runs), said


@pytest.mark.parametrize("step", FAULTS)
def test_injected_failure(host, step):
    fault, line = FAULTS[step]
    options = ["--on-event", "true"] if "--on-event" in step else []
    result, said = outcome(host, *broken_run(fault, *options))
    assert result == outcome(host)[0]
    assert [told[: len(line)] for told in said] == [line]


@pytest.mark.parametrize("limit", [5, 7, 9, 12])
def test_too_few_descriptors(host, limit):
    prlimit = ["prlimit", f"--nofile={limit}"]
    run = ["rankwatch", "run", "--tier", "procfs", "--"]
    result, said = outcome(host, *prlimit, *run)
    assert result == outcome(host, *prlimit)[0]
    assert [told[: len(NOT_WATCHED)] for told in said] == [NOT_WATCHED]


def test_bad_settings_and_state_folder(host):
    (host.folder / "config.toml").write_text("placement =")
    host.environment["RANKWATCH_CONFIG"] = str(host.folder / "config.toml")
    host.environment["RANKWATCH_STATE_DIR"] = f"{os.devnull}/state"
    result, (settings, store) = outcome(host, "rankwatch", "run", "--tier", "procfs", "--")
    assert result == outcome(host)[0]
    assert ("using the default settings" in settings, "will not be saved" in store) == (True, True)


def test_unwatched_command_gets_its_signals(host):
    job = host.start(*broken_run("socket.send_fds = fail"), *host.job("rank"))
    assert job.ready(1) == {-1: job.pid}
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait() == -signal.SIGTERM


def test_missing_command_is_still_127(host):
    result = host.run(*broken_run("os.fork = fail"), "no-such-command", check=False)
    assert result.returncode == 127
    assert result.stderr.endswith("cannot run no-such-command: command not found\n")
