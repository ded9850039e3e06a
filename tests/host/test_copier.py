"""The copier that `run` puts into a job's output without probes changes nothing for it."""

import fcntl
import os
import shlex
import signal
import struct
import subprocess
import termios

from support.processes import command_of, descendants, engine_of, kill_and_await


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


def test_output_goes_on_when_all_of_rankwatch_is_killed(host):
    script = "import sys\nfor line in sys.stdin: print(line, end='', flush=True)"
    job = host.watch(
        "python", "-c", script, tier="procfs", stdin=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    job.read_line()

    def echo(text):
        job.process.stdin.write(text.encode())
        job.process.stdin.flush()
        return job.read_line()

    assert echo("before\n") == "before\n"
    engine = engine_of(job.pid)
    own = [job.pid, *(each.key.pid for each in descendants(job.pid) if each.parent != engine)]
    ours = [os.pidfd_open(each) for each in own if "rankwatch" in command_of(each)]
    assert len(ours) == 3  # run, its engine and the copier
    for pidfd in ours:
        kill_and_await(pidfd)
    assert echo("after\n") == "after\n"
    job.process.stdin.close()
    assert job.process.stdout.read() == b""


def test_command_learns_that_its_reader_has_gone(host):
    job = host.watch("yes", tier="procfs", stderr=subprocess.STDOUT)
    job.read_line()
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
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 50, 132, 0, 0))
    await_text(b"resized")
    assert (job.wait(), termios.tcgetattr(terminal)) == (0, before)
    os.close(master), os.close(terminal)
