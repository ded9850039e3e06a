"""A job cannot tell that `run` wraps it."""

import os
import signal

import pytest

from support.processes import children, engine_of, kill_and_await, state_of
from support.reports import root_cause
from support.terminal import Terminal
from support.waiting import wait_until

COUNT_SIGNALS = """
import signal, sys
sys.path.insert(0, sys.argv[1])
from progress import report
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN, signal.SIGRTMAX])
report("ready")
while signal.sigwait([signal.SIGRTMIN, signal.SIGRTMAX]) == signal.SIGRTMIN:
    report("signal")
"""
SHOW_PROCESS_STATE = (
    "grep -E '^(Sig(Blk|Ign)|Umask|NoNewPrivs)' /proc/self/status; cat /proc/self/limits; "
    "ls /proc/self/fd; pwd; env | sort"
)


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("exit 0", 0),
        ("exit 42", 42),
        ("kill -TERM $$", -15),
        ("kill -KILL $$", -9),
        ("kill -SEGV $$", -11),
    ],
)
def test_exits_as_the_command_does(host, script, status):
    job = host.watch("sh", "-c", script)
    report = host.report(job)
    assert job.wait() == status
    assert (report["root_cause"] is None) == (status == 0) == (job.stderr == "")


@pytest.mark.parametrize(
    "setting", ["true", "trap '' INT HUP", "exec 7</dev/null <&-", "unset LANG LC_ALL LC_CTYPE"]
)
def test_command_inherits_what_it_would_have(host, setting):
    def state(*wrapper):
        command = [*wrapper, "sh", "-c", SHOW_PROCESS_STATE]
        return host.run("sh", "-c", f'{setting}; exec "$@"', "sh", *command).stdout

    assert state("rankwatch", "run", "--") == state()


def test_input_and_output_pass_through_a_pipeline(host):
    piped = host.run("sh", "-c", r"printf 'a\0b' | rankwatch run -- cat | tee copy")
    assert (piped.stdout, piped.stderr) == ("a\0b", "")
    assert host.run("sh", "-c", "rankwatch run -- yes 2>/dev/null | head -n 1").stdout == "y\n"


def test_options_after_the_command_belong_to_it(host):
    assert host.run("rankwatch", "run", "echo", "--report", "--", "-x").stdout == "--report -- -x\n"


def test_script_without_an_interpreter_line_runs(host):
    (host.folder / "old").write_text('echo "ran $1"')
    (host.folder / "old").chmod(0o755)
    assert host.run("rankwatch", "run", "--", "./old", "a b").stdout == "ran a b\n"


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to run", "to the group"])
def test_each_signal_arrives_once(host, send):
    job = host.watch("python", "-c", COUNT_SIGNALS, host.jobs)
    job.ready(1)
    # Real-time signals queue and arrive lowest first, so none can hide behind another.
    for count in range(1, 8):
        send(job.pid, signal.SIGRTMIN)
        job.expect("signal", count)
    os.kill(job.pid, signal.SIGRTMAX)
    assert (job.process.stdout.read(), job.wait()) == (b"", 0)


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to run", "to the group"])
def test_flood_of_one_signal_does_not_hold_back_another(host, send):
    job = host.watch("python", "-c", COUNT_SIGNALS, host.jobs)
    job.ready(1)
    # These queue, and would take `run` 10 s to pass on.
    for _ in range(500):
        os.kill(job.pid, signal.SIGRTMIN)
    send(job.pid, signal.SIGRTMAX)
    assert job.process.stdout.read().count(b"signal") < 250
    assert job.wait() == 0


def test_stopping_only_the_command_does_not_strand_run(host):
    job = host.watch(*host.job("rank"), "--steps", 100)
    (pid,) = job.ready(1).values()
    os.kill(pid, signal.SIGSTOP)
    os.kill(pid, signal.SIGCONT)
    assert job.wait() == 0


def test_crash_of_the_engine_changes_nothing_for_the_job(host):
    job = host.watch(*host.job("rank"), "exit_with_3")
    (pid,) = job.ready(1).values()
    host.await_report(pid, lambda report: report["findings"])  # it has been saved
    kill_and_await(os.pidfd_open(engine_of(job.pid)))
    os.kill(pid, signal.SIGUSR1)
    report = host.report(job)
    assert (job.wait(), report["tier"]) == (3, None)
    assert root_cause(report, "exit_status", pid)["exit"]["code"] == 3
    assert "can no longer watch this job" in job.stderr
    assert [each["state"] for each in host.ask("jobs")] == ["failed"]


def test_kill_of_a_rank_is_not_ruled_out_once_the_engine_is_lost(host):
    job = host.watch(*host.toy_job())
    pids = job.ready()
    kill_and_await(os.pidfd_open(engine_of(job.pid)))
    os.kill(pids[1], signal.SIGKILL)
    root = host.report(job)["root_cause"]
    assert root["ruled_out"] == []
    assert "was killed first" in root["missing"][0]


def test_killing_run_spares_the_job(host):
    job = host.watch(*host.job("rank"), "--survive", "SIGTERM")
    (pid,) = job.ready(1).values()
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    os.kill(pid, signal.SIGTERM)
    assert job.expect("survived")


def test_nothing_is_left_running(host):
    job = host.watch(*host.job("rank"), "exit_with_3")
    (pid,) = job.ready(1).values()
    helpers = children(job.pid)
    os.kill(pid, signal.SIGUSR1)
    job.wait()
    # `run` does not wait while the kernel takes the engine's probes off.
    assert helpers
    wait_until(lambda: all(state_of(each) in "XZ" for each in helpers), "its helpers to end")


@pytest.fixture
def terminal(host):
    shell = Terminal(host)
    yield shell
    shell.close()


def test_ctrl_c_arrives_once_and_is_one_line(host, terminal):
    terminal.type(f"rankwatch run -- python {host.jobs}/rank.py; echo not reached\n")
    terminal.expect('"ready"')
    terminal.type("\x03")
    output = terminal.expect_prompt()
    assert output.count("KeyboardInterrupt") == 1
    assert "was interrupted with Ctrl-C." in output
    assert "not reached" not in output
    assert host.ask("why")["root_cause"]["cause"] == "interrupted"


@pytest.mark.parametrize("tier", ["", "--tier procfs"], ids=["best", "procfs"])
def test_ctrl_z_and_fg(terminal, tier):
    terminal.type(f"rankwatch run {tier} -- python -c 'print(6 * 7); print(input() * 2)'\n")
    terminal.expect("42")
    terminal.type("\x1a")
    assert "Stopped" in terminal.expect_prompt()
    terminal.type("fg\nab\n")
    terminal.expect("abab")
    terminal.expect_prompt()
    terminal.type("echo status $?\n")
    terminal.expect("status 0")


def test_pdb_and_tqdm_have_the_terminal(terminal):
    program = "import tqdm; list(tqdm.trange(3, disable=None)); breakpoint(); print(7 * 8)"
    terminal.type(f"rankwatch run -- python -c '{program}'\n")
    assert "3/3" in terminal.expect("(Pdb)")
    terminal.type("p 6 * 7\n")
    terminal.expect("42")
    terminal.type("c\n")
    assert "rankwatch" not in terminal.expect_prompt()


def test_command_with_a_process_group_of_its_own_keeps_the_terminal(terminal):
    terminal.type("rankwatch run -- timeout 600 python -c 'print(6 * 7); print(input() * 2)'\n")
    terminal.expect("42")
    terminal.type("ab\n")
    terminal.expect("abab")


def test_command_that_suspends_itself_gives_the_prompt_back(terminal):
    terminal.type("rankwatch run -- sh -c 'kill -TSTP $$; echo $((6 * 7))'\n")
    assert "Stopped" in terminal.expect_prompt()
    terminal.type("fg\n")
    terminal.expect("42\r")
