"""The copier that `run` puts into a job's output without probes changes nothing for it."""

import fcntl
import os
import re
import select
import shlex
import signal
import struct
import subprocess
import termios
import tty

import pytest

from support.processes import children, command_of, engine_of, kill_and_await, state_of
from support.reports import root_cause
from support.waiting import wait_until


def test_copied_output_is_whole_and_in_order(host):
    script = (
        "import os\nfor n in range(30_000): os.write(1 + n % 2, b'%d \\xff\\r\\n' % n)\nexit(3)"
    )
    job = host.watch("python", "-c", script, tier="procfs", stderr=subprocess.STDOUT)
    _, _, output = job.process.stdout.read().partition(b"\n")
    expected = b"".join(b"%d \xff\r\n" % n for n in range(30_000))
    assert output.startswith(expected + b"\n-----")
    assert host.report(job)["root_cause"]["output"][-1].startswith("29999")


def test_command_still_has_a_terminal_of_the_same_size(host):
    master, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
    script = "import os; print(os.isatty(1), os.isatty(2), *os.get_terminal_size(2)); print('end')"
    command = shlex.join(["rankwatch", "run", "--tier", "procfs", "--", "python", "-c", script])
    host.run("sh", "-c", f"exec {command} >&2", stderr=terminal)
    shown = b""
    while not shown.endswith(b"end\r\n"):
        shown += os.read(master, 4096)
    os.close(master), os.close(terminal)
    assert shown.endswith(b"\r\nTrue True 111 33\r\nend\r\n")


def test_direct_output_leaves_stderr_alone(host):
    same = 'test "$(readlink /proc/$$/fd/2)" = "$(readlink /proc/$PPID/fd/2)"'
    run = ["rankwatch", "run", "--tier", "procfs"]
    for options, status in ((["--direct-output"], 0), ([], 1)):
        job = host.start(*run, *options, "--", "sh", "-c", same, stderr=subprocess.STDOUT)
        assert job.wait() == status


# For each number that it is given, it prints so many further lines.
COUNTING = """
import itertools, os, sys
numbers = itertools.count()
for count in sys.stdin:
    for number in itertools.islice(numbers, int(count)):
        print(f"{number:0999}", flush=True)
raise ValueError("its own")
"""
MORE_THAN_IS_BUFFERED = 300


class Copied:
    """A counting job under `run`, with its output on a pipe or a terminal."""

    def __init__(self, host, kind):
        reading, writing = os.pipe() if kind == "pipe" else os.openpty()
        if kind == "terminal":
            tty.setraw(writing)
        run = ["rankwatch", "run", "--tier", "procfs", "--report", host.report_file, "--"]
        command = ["sh", "-c", 'exec "$@" >&2', "sh", *run, "python", "-c", COUNTING]
        self.job = host.start(*command, stdin=subprocess.PIPE, stderr=writing)
        os.close(writing)
        self.output, self._count = open(reading, "rb"), 0  # noqa: SIM115
        assert b"tier cannot see" in self.output.readline()
        self.check_output(1)
        self.pid = child_with("itertools", self.job.pid)
        self._known = {"run": self.job.pid, "engine": engine_of(self.job.pid)}

    def find(self, name):
        """Looks the shell and the copier up once, since they can lose their parents."""
        if name not in self._known:
            self._known["shell"] = self._known.get("shell") or child_with("$COPIER", self.job.pid)
            self._known["copier"] = child_with("copier.py", self._known["shell"])
        return self._known[name]

    def send(self, actions):
        """Each is `kill` or `stop`, and a name."""
        for verb, name, pid in [(*each, self.find(each[1])) for each in map(str.split, actions)]:
            if verb == "stop":
                os.kill(pid, signal.SIGSTOP)
            else:
                kill_and_await(os.pidfd_open(self._known.pop(name)))

    def ask_for(self, count):
        self.job.process.stdin.write(b"%d\n" % count)
        self.job.process.stdin.flush()

    def expect(self, count):
        for number in range(self._count, self._count + count):
            assert self.output.readline() == b"%0999d\n" % number
        self._count += count

    def check_output(self, count=MORE_THAN_IS_BUFFERED):
        self.ask_for(count)
        self.expect(count)

    def await_rest(self):
        """Until then the copier may not have counted its last write, and a kill would repeat it."""
        copier = self.find("copier")
        wait_until(lambda: state_of(copier) == "S", "the copier to wait")


def child_with(words, parent):
    (child,) = wait_until(
        lambda: [each for each in children(parent) if words in command_of(each)], words
    )
    return child


ACCIDENTS = {
    "kills": [
        ["kill copier"],
        ["kill shell", "kill copier"],
        ["kill shell"],
        ["kill copier"],
        ["stop shell", "kill copier"],
        ["stop shell", "stop copier"],
        ["stop copier", "kill shell", "kill copier"],
    ],
    "kills by pattern": [
        ["kill run", "kill engine", "kill copier"],
        ["kill copier"],
        ["kill copier"],
        ["stop copier"],
        ["kill shell", "stop copier"],
    ],
}


@pytest.mark.parametrize(
    ("kind", "accidents"),
    [
        ("pipe", "kills"),
        ("terminal", "kills by pattern"),
        pytest.param("terminal", "kills", marks=pytest.mark.full),
        pytest.param("pipe", "kills by pattern", marks=pytest.mark.full),
    ],
)
def test_job_and_output_outlast_kills_and_stops(host, kind, accidents):
    copied = Copied(host, kind)
    assert not {"rankwatch", "python"} & set(
        re.findall(r"\w+", command_of(copied.find("shell")).lower())
    )
    for actions in ACCIDENTS[accidents]:
        copied.await_rest()
        copied.send(actions)
        copied.check_output()
    copied.job.process.stdin.close()
    assert b"ValueError: its own\n" in (each.lstrip() for each in copied.output)
    if accidents == "kills":
        assert root_cause(host.report(copied.job), "python_exception", copied.pid)
    copied.output.close()


def is_full(pipe):
    with open(pipe, "wb") as file:
        return not select.select([], [file], [], 0)[1]


def test_what_a_killed_copier_had_read_is_passed_on_once(host):
    copied = Copied(host, "pipe")
    copied.ask_for(MORE_THAN_IS_BUFFERED)
    for actions in (["kill copier"], ["kill shell", "kill copier"], ["stop copier"]):
        wait_until(lambda: is_full(f"/proc/{copied.pid}/fd/1"), "the job to wait for its reader")
        copied.await_rest()
        copied.send(actions)
    copied.expect(MORE_THAN_IS_BUFFERED)
    copied.output.close()


@pytest.mark.parametrize("kind", ["pipe", pytest.param("terminal", marks=pytest.mark.full)])
def test_kills_in_the_middle_of_copying_lose_nothing(host, kind):
    copied = Copied(host, kind)
    copied.ask_for(count := 12_000)
    seen = set()
    for line in copied.output:
        seen.add(line[-11:])  # a repeated write can begin within a line
        if line.endswith(b"%010d\n" % count):
            break
        if line.endswith(b"500\n"):
            copied.send(["kill copier"])
    assert seen >= {b"%010d\n" % number for number in range(1, count + 1)}
    copied.output.close()


@pytest.mark.full
def test_cat_stands_in_for_a_copier_that_crashes(host):
    copied = Copied(host, "pipe")
    copied.await_rest()
    shell = copied.find("shell")
    os.kill(copied.find("copier"), signal.SIGSEGV)
    os.kill(child_with("cat\0", shell), signal.SIGSTOP)
    copied.check_output()
    copied.output.close()


@pytest.mark.parametrize("kills_the_shell", [False, True])
def test_command_learns_that_its_reader_has_gone(host, kills_the_shell):
    job = host.watch("yes", tier="procfs", stderr=subprocess.STDOUT)
    job.await_line("y\n")
    if kills_the_shell:
        kill_and_await(os.pidfd_open(child_with("$COPIER", job.pid)))
    job.process.stdout.close()
    assert job.wait() == -signal.SIGPIPE


def test_reader_of_a_named_pipe_can_be_restarted(host):
    os.mkfifo(fifo := host.folder / "fifo")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    with open(fifo, "w") as stderr:
        script = "echo up; read; echo restarted >&2"
        job = host.watch("bash", "-c", script, tier="procfs", stdin=subprocess.PIPE, stderr=stderr)
    job.read_line()
    os.close(reader)
    host.run("python", "-c", "pass")  # in which the copier could notice
    with open(fifo) as second:
        job.process.stdin.close()
        assert second.read().endswith("restarted\n")
    assert job.wait() == 0


ON_A_TERMINAL = """
import os, signal, tty
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
keys = os.open(os.ttyname(2), os.O_RDONLY)
tty.setcbreak(keys)
print("paging")
print("key", os.read(keys, 1))
while os.get_terminal_size(2).columns != 132:
    signal.sigwait([signal.SIGWINCH])
print("resized")
"""


def test_pager_gets_its_keys_and_a_new_size(host):
    master, terminal = os.openpty()
    before = termios.tcgetattr(terminal)
    attach = f'exec setsid --ctty "$@" <>{os.ttyname(terminal)} >&0 2>&0'
    run = ["rankwatch", "run", "--tier", "procfs", "--", "python", "-c", ON_A_TERMINAL]
    job = host.start("sh", "-c", attach, "sh", *run, start_new_session=False)

    def await_text(text, shown=b""):
        while text not in shown:
            shown += os.read(master, 4096)

    await_text(b"paging")
    os.write(master, b"q")
    await_text(b"key b'q'")
    # The next copier has to know which mode to restore.
    kill_and_await(os.pidfd_open(child_with("copier.py", child_with("$COPIER", job.pid))))
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 50, 132, 0, 0))
    await_text(b"resized")
    assert (job.wait(), termios.tcgetattr(terminal)) == (0, before)
    os.close(master), os.close(terminal)
