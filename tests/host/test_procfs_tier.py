"""Without privileges the answer is thinner, and still true."""

import contextlib
import fcntl
import os
import select
import shlex
import signal
import struct
import subprocess
import termios

import pytest

from support.reports import MIB, functions, launcher, one_screen, rank, root_cause


def start(host, *options):
    host.start_daemon("--tier", "procfs")
    job = host.watch(*host.toy_job(*options))
    pids = job.ready()
    host.await_ranks(2)
    return job, pids


def test_sigkill_is_neither_given_a_sender_nor_called_an_oom_kill(host):
    job, pids = start(host, "--wait-to-be-stopped")
    os.kill(job.launcher, signal.SIGSTOP)  # before Linux 6.15, the status is read from the zombie
    host.kill(pids[1])
    host.ask("why", pids[1])
    os.kill(job.launcher, signal.SIGCONT)
    report = host.report(job)
    root = root_cause(report, "unknown", pids[1])
    assert (report["tier"], root["confidence"], root["sender"]) == ("procfs", "unknown", None)
    assert root["exit"]["signal"] == "SIGKILL"
    assert root["memory"]["anon"] > MIB
    assert "cannot see senders" in root["missing"][0]
    assert rank(report, 0)["cause"] in ("launcher_teardown", "unknown")


def test_signal_to_run_is_still_credited_to_its_sender(host):
    job, _ = start(host, "--wait-to-be-stopped")
    os.kill(job.pid, signal.SIGTERM)
    report = host.report(job)
    root = root_cause(report, "killed_by_process", launcher(report)["pid"])
    assert (root["sender"]["pid"], root["confidence"]) == (os.getpid(), "inferred")


def test_healthy_job_raises_no_alarm(host):
    job = host.watch(*host.toy_job("kill_helpers", "--steps", 50), tier="procfs")
    report = host.report(job)
    assert report["job"]["state"] == "completed"
    assert job.stderr == (
        "rankwatch: the procfs tier cannot see signal senders; see `rankwatch doctor`\n"
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has capabilities to drop")
def test_tier_is_chosen_by_itself_without_capabilities(host):
    job = host.start(
        "setpriv", "--bounding-set=-all", "--inh-caps=-all",
        "rankwatch", "run", "--report", host.report_file, "--", "sh", "-c", "exit 5",
    )  # fmt: skip
    report = host.report(job)
    assert (report["tier"], report["root_cause"]["exit"]["code"], job.wait()) == ("procfs", 5, 5)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has capabilities to drop")
def test_job_runs_even_if_it_cannot_be_watched(host):
    result = host.run(
        "setpriv", "--bounding-set=-all", "--inh-caps=-all",
        "rankwatch", "run", "--tier", "libbpf", "--", "echo", "ran",
    )  # fmt: skip
    assert (result.stdout, result.stderr.count("\n")) == ("ran\n", 1)
    assert "runs all the same: the libbpf tier is unavailable: it needs CAP_BPF" in result.stderr


FAILING = "import sys; print('step 7/9'); print('out', flush=True); {}['the key']"


@pytest.mark.parametrize("stderr", ["terminal", "pipe", "file", "appended file", "nothing"])
def test_exception_is_seen_wherever_stderr_leads(host, stderr):
    master, terminal = os.openpty()
    (host.folder / "log").write_text(
        "Traceback (most recent call last):\nOldError: of a past run\n"
    )
    with open(host.folder / "log", "a") as appended:
        targets = {
            "terminal": terminal,
            "pipe": subprocess.PIPE,
            "nothing": subprocess.DEVNULL,
            "appended file": appended,
        }
        options = {"stderr": targets[stderr]} if stderr in targets else {}
        root = host.report(host.watch("python", "-c", FAILING, tier="procfs", **options))[
            "root_cause"
        ]
    os.close(master), os.close(terminal)
    assert (root["cause"], root["confidence"]) == ("python_exception", "inferred")
    assert (root["exception"]["type"], functions(root)) == ("KeyError", ["<module>"])
    assert "OldError" not in str(root)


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


def descendants(host, pid):
    listed = host.run("pgrep", "-P", pid, check=False).stdout.split()
    return [each for child in map(int, listed) for each in (child, *descendants(host, child))]


def command_of(pid):
    with open(f"/proc/{pid}/cmdline") as file:
        return file.read()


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
    own = [job.pid, *descendants(host, job.pid)]
    ours = [os.pidfd_open(each) for each in own if "rankwatch" in command_of(each)]
    assert len(ours) == 3  # run, its engine and the copier
    for pidfd in ours:
        signal.pidfd_send_signal(pidfd, signal.SIGKILL)
        select.select([pidfd], [], [])
        os.close(pidfd)
    assert echo("after\n") == "after\n"
    job.process.stdin.close()
    assert job.process.stdout.read() == b""


def test_command_learns_that_its_reader_has_gone(host):
    job = host.watch("yes", tier="procfs", stderr=subprocess.STDOUT)
    job.read_line()
    job.process.stdout.close()
    assert job.wait() == -signal.SIGPIPE


def test_unlabelled_traceback_goes_to_the_rank_that_wrote_it(host):
    job, pids = start(host, "raise_error", "--wait-to-be-stopped")
    os.kill(job.launcher, signal.SIGSTOP)
    host.kill(pids[1], signal.SIGUSR1)
    root_cause(host.ask("why", pids[1]), "python_exception", pids[1])
    os.kill(job.launcher, signal.SIGCONT)
    report = host.report(job)
    assert functions(root_cause(report, "python_exception", pids[1]))[0] == "raise_error"
    assert rank(report, 0)["exception"] is None


def test_first_rank_to_exit_is_not_blamed_for_anothers_traceback(host):
    job, pids = start(host, "raise_and_linger", "--exit-at-once")
    os.kill(pids[1], signal.SIGUSR1)
    root = host.report(job)["root_cause"]
    assert (root["cause"], root["pid"]) == ("python_exception", pids[1]) or (
        root["cause"] == "unknown"
    )
    assert "7 columns, not 8" in one_screen(host)


def test_without_output_the_first_exit_proves_nothing(host):
    host.start_daemon("--tier", "procfs")
    job = host.start(*host.toy_job("raise_and_linger", "--exit-at-once"), stderr=subprocess.DEVNULL)
    pids = job.ready()
    host.await_ranks(2)
    os.kill(pids[1], signal.SIGUSR1)
    job.wait()
    assert host.ask("why", pids[0])["root_cause"]["cause"] == "unknown"


@pytest.mark.slow
def test_torchrun_through_tee(host):
    command = shlex.join(map(str, host.torchrun("raise_error")))
    job = host.watch(
        "sh", "-c", f"{command} 2>&1 | tee log", tier="procfs", stderr=subprocess.STDOUT
    )
    pids = job.ready()
    os.kill(pids[1], signal.SIGUSR1)
    job.process.stdout.read()
    report = host.report(job)
    assert functions(root_cause(report, "python_exception", pids[1]))[0] == "raise_error"
    assert rank(report, 0)["caused_by"] == report["root_cause"]["id"]


def test_watcher_that_is_killed_with_its_job_has_saved_enough(host):
    job = host.watch(*host.toy_job("--hold", 30), tier="procfs")
    pids = job.ready()
    host.await_report(pids[1], lambda report: rank(report, 1)["stack"])
    everything = [os.pidfd_open(each) for each in (job.pid, *descendants(host, job.pid))]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pidfd in everything:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, number)
    for pidfd in everything:
        select.select([pidfd], [], [])
        os.close(pidfd)
    root = host.ask("why")["root_cause"]
    assert (root["cause"], root["role"], root["exit"]["signal"]) == ("unknown", "rank", None)
    assert root["memory"]["anon"] > 30 * MIB
    assert "rankwatch was killed before it could see how" in one_screen(host)


def test_job_that_outlives_its_engine_is_not_called_a_failure(host):
    job = host.watch(*host.job("rank"), "finish_early", tier="procfs")
    pid = job.ready(1)[-1]
    host.await_report(pid, lambda report: report["findings"])
    (engine,) = [each for each in descendants(host, job.pid) if "embedded" in command_of(each)]
    os.kill(engine, signal.SIGKILL)
    os.kill(pid, signal.SIGUSR1)
    assert job.wait() == 0
    assert host.ask("why", pid)["job"]["state"] == "completed"


@pytest.mark.slow
def test_status_that_the_kernel_did_not_keep_is_taken_from_the_launchers_output(host):
    as_before_linux_6_15 = (
        "import sys, rankwatch.cli, rankwatch.sources.procfs as procfs\n"
        "procfs._reaped_status = lambda pidfd: None\n"
        "rankwatch.cli.main(sys.argv[1:])"
    )
    options = ["daemon", "--tier", "procfs", "--under", os.getpid()]
    daemon = host.start("python", "-c", as_before_linux_6_15, *options, stderr=subprocess.STDOUT)
    while "listening on" not in daemon.read_line():
        pass
    job = host.start(*host.torchrun())
    pids = job.ready()
    host.await_ranks(2)
    os.kill(daemon.pid, signal.SIGSTOP)
    os.kill(pids[1], signal.SIGKILL)
    job.wait()
    os.kill(daemon.pid, signal.SIGCONT)
    report = host.await_report(pids[1], lambda report: rank(report, 1)["exit"]["signal"])
    root = root_cause(report, "unknown", pids[1])
    assert (root["exit"]["signal"], root["basis"]) == ("SIGKILL", ["Its launcher says so."])


BYSTANDER = """
import os, signal, sys, time, traceback
from progress import report
rank = int(os.environ["RANK"])
woken, wake = os.pipe()
signal.signal(signal.SIGUSR1, lambda *_: os.write(wake, b"x"))
{before}
report("ready")
os.read(woken, 1)
{failure}
"""
GIVING_UP = "sys.exit('loss is NaN')"
CAUGHT = """
if rank == 0:
    try: import absent
    except ImportError: traceback.print_exc()
for batch in range(15):
    print("batch", batch, file=sys.stderr); time.sleep(0.1)
"""


def run_script(host, text, ranks=2):
    (host.folder / "train.py").write_text(text)
    command = [*host.job("launch"), ranks, "python", "train.py"]
    return host.watch(*command, tier="procfs", env={"PYTHONPATH": str(host.jobs)})


@pytest.mark.parametrize(
    ("before", "failure"),
    [
        ("signal.signal(15, lambda *_: sys.exit(143))", GIVING_UP),
        ("signal.signal(15, lambda *_: 1 / 0)", GIVING_UP),
        (
            "signal.signal(15, lambda *_: sys.exit(1))",
            "raise ConnectionResetError(104, 'Connection reset by peer')",
        ),
        (CAUGHT, GIVING_UP),
        ("rank or os.system('python -c \"import absent\"')", GIVING_UP),
    ],
    ids=["exits 143", "handler raises", "handler exits 1", "caught earlier", "its child raised"],
)
def test_rank_that_the_launcher_stopped_is_not_blamed(host, before, failure):
    job = run_script(host, BYSTANDER.format(before=before, failure=failure))
    pids = job.ready()
    host.await_report(pids[1], lambda report: len(report["findings"]) == 3)
    os.kill(pids[1], signal.SIGUSR1)
    root = host.report(job)["root_cause"]
    assert root["pid"] == pids[1] or (
        root["cause"] == "unknown" and root["summary"].startswith("Rank 1")
    ), root["summary"]
    assert "absent" not in root["summary"]


def test_handled_sigterm_is_not_called_a_plain_exit(host):
    job = run_script(
        host, BYSTANDER.format(before="signal.signal(15, lambda *_: os._exit(143))", failure="")
    )
    pids = job.ready()
    host.await_report(pids[1], lambda report: len(report["findings"]) == 3)
    os.kill(pids[1], signal.SIGTERM)
    assert "means SIGTERM" in root_cause(host.report(job), "unknown", pids[1])["summary"]


def test_helper_that_a_rank_killed_does_not_hide_its_exception(host):
    host.start_daemon("--tier", "procfs")
    before = "import subprocess; helper = subprocess.Popen(['sleep', '600'])"
    job = run_script(host, BYSTANDER.format(before=before, failure="helper.kill(); {}['x']"), 1)
    (pid,) = job.ready(1).values()
    while not any(row.workers for row in host.client.ranks()):
        pass
    os.kill(pid, signal.SIGUSR1)
    root_cause(host.report(job), "python_exception", pid)


@pytest.mark.parametrize("inside", [False, True])
def test_traceback_of_an_earlier_step_is_not_this_ones(host, inside):
    (host.folder / "step.py").write_text("import sys; int(sys.argv[1]); sys.exit('loss is NaN')")
    (host.folder / "other.py").write_text("int('x')")
    run = f"rankwatch run --tier procfs --report {host.report_file} --"
    script = (
        f"{run} bash -c 'python other.py; python step.py 1'"
        if inside
        else f"python step.py x; {run} python step.py 1"
    )
    root = host.report(host.start("bash", "-c", f"{{ {script}; }} > log 2>&1"))["root_cause"]
    assert (root["cause"], root["exception"]) == ("exit_status", None)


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
