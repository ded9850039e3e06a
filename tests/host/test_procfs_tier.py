"""Without privileges the answer is thinner, and still true."""

import contextlib
import os
import select
import shlex
import signal
import subprocess

import pytest

from rankwatch import Client
from rankwatch.client.locate import engine_address
from rankwatch.sources import proc
from support.processes import await_open, descendants, engine_of, state_of
from support.reports import MIB, functions, launcher, one_screen, rank, root_cause
from support.waiting import wait_until


def start(host, *options):
    daemon = host.start_daemon("--tier", "procfs")
    job = host.watch(*host.toy_job(*options))
    pids = job.ready()
    host.await_ranks(2)
    for pid in pids.values():
        await_open(daemon.pid, f"/proc/{pid}/task/{pid}/io")  # what it writes is counted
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
        "rankwatch: the procfs tier cannot see signal senders; "
        "`run --hook` adds exact exceptions and crash lines; see `rankwatch doctor`\n"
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
    assert "but it still runs: the libbpf tier is unavailable: it needs CAP_BPF" in result.stderr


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


def test_output_is_followed_from_the_exec_that_redirects_it(host):
    """A script's last step can fail before the next round."""
    no_rounds = "from rankwatch.sources.streams import follower; follower._ROUND = 10**15"
    daemon = host.start_daemon("--tier", "procfs", altered_by=no_rounds)
    script = 'echo preparing; read; exec python -c "input(); {}[1]" 2>log'
    job = host.watch("bash", "-c", script, stdin=subprocess.PIPE)
    job.read_line()
    os.write(job.process.stdin.fileno(), b"\n")
    await_open(daemon.pid, host.folder / "log")
    os.write(job.process.stdin.fileno(), b"\n")
    assert host.report(job)["root_cause"]["exception"]["type"] == "KeyError"


def test_python_that_polling_missed_still_has_its_exception(host):
    daemon = host.start_daemon("--tier", "procfs")
    script = 'exec 2>log; echo $$; read; exec python -c "{}[1]"'
    job = host.watch("bash", "-c", script, stdin=subprocess.PIPE)
    shell = int(job.read_line())
    await_open(daemon.pid, host.folder / "log")
    os.kill(daemon.pid, signal.SIGSTOP)
    os.write(job.process.stdin.fileno(), b"\n")
    wait_until(lambda: state_of(shell) in "ZX", "the end of Python")
    os.kill(daemon.pid, signal.SIGCONT)
    root = host.report(job)["root_cause"]
    assert (root["exception"]["type"], root["confidence"]) == ("KeyError", "inferred")


def test_unlabelled_traceback_goes_to_the_rank_that_wrote_it(host):
    job, pids = start(host, "raise_error", "--wait-to-be-stopped")
    os.kill(job.launcher, signal.SIGSTOP)
    host.kill(pids[1], signal.SIGUSR1)
    host.await_report(pids[1], lambda report: report["root_cause"]["cause"] == "python_exception")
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


@pytest.mark.full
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


@pytest.mark.full
def test_watcher_that_is_killed_with_its_job_has_saved_enough(host):
    job = host.watch(*host.toy_job("--hold", 30), tier="procfs")
    pids = job.ready()
    host.await_report(pids[1], lambda report: rank(report, 1)["stack"])
    everything = [os.pidfd_open(job.pid)]
    for each in descendants(job.pid):
        with contextlib.suppress(ProcessLookupError):
            everything.append(os.pidfd_open(each.key.pid))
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
    os.kill(engine_of(job.pid), signal.SIGKILL)
    os.kill(pid, signal.SIGUSR1)
    assert job.wait() == 0
    assert host.ask("why", pid)["job"]["state"] == "completed"


@pytest.mark.full
def test_status_that_the_kernel_did_not_keep_is_taken_from_the_launchers_output(host):
    as_before_linux_6_15 = (
        "from rankwatch.sources import procfs; procfs._reaped_status = lambda pidfd: None"
    )
    daemon = host.start_daemon("--tier", "procfs", altered_by=as_before_linux_6_15)
    job = host.start(*host.torchrun())
    pids = job.ready()
    host.await_ranks(2)
    os.kill(daemon.pid, signal.SIGSTOP)
    os.kill(pids[1], signal.SIGKILL)
    job.wait()
    os.kill(daemon.pid, signal.SIGCONT)
    report = host.await_report(pids[1], lambda report: rank(report, 1)["exit"]["signal"])
    root = root_cause(report, "unknown", pids[1])
    assert (root["exit"]["signal"], root["basis"]) == (
        "SIGKILL",
        ["The launcher reported this signal."],
    )


BYSTANDER = """
import os, signal, sys, time, traceback
from progress import report
rank = int(os.environ.get("RANK", 0))
woken, wake = os.pipe()
signal.signal(signal.SIGUSR1, lambda *_: os.write(wake, b"x"))
{before}
report("ready")
os.read(woken, 1)
{failure}
"""
GIVING_UP = "sys.exit('out of data')"
CAUGHT = """
if rank == 0:
    try: import absent
    except ImportError: traceback.print_exc()
for batch in range(40):
    print("batch", batch, file=sys.stderr); time.sleep(0.1)
"""


def run_script(host, text, launch=True):
    (host.folder / "train.py").write_text(text)
    command = [*([*host.job("launch"), 2] if launch else []), "python", "train.py"]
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
    before = "import subprocess; helper = subprocess.Popen(['sleep', '600'])"
    script = BYSTANDER.format(before=before, failure="helper.kill(); helper.wait(); {}['x']")
    job = run_script(host, script, launch=False)
    (pid,) = job.ready(1).values()
    client = Client(engine_address(*proc.stat(job.pid).key), timeout=120)
    wait_until(lambda: any(row.workers for row in client.ranks()), "the worker to be seen")
    os.kill(pid, signal.SIGUSR1)
    root_cause(host.report(job), "python_exception", pid)


STEP = """
import os, sys, rankwatch
int(sys.argv[1])
while not any(row.pid == os.getpid() for row in rankwatch.Client().ranks()):
    pass
sys.exit("out of data")
"""


@pytest.mark.parametrize("inside", [False, True])
def test_traceback_of_an_earlier_step_is_not_this_ones(host, inside):
    (host.folder / "step.py").write_text(STEP)
    (host.folder / "other.py").write_text("int('x')")
    run = f"rankwatch run --tier procfs --report {host.report_file} --"
    script = (
        f"{run} bash -c 'python other.py; python step.py 1'"
        if inside
        else f"python step.py x; {run} python step.py 1"
    )
    root = host.report(host.start("bash", "-c", f"{{ {script}; }} > log 2>&1"))["root_cause"]
    assert (root["cause"], root["exception"]) == ("exit_status", None)
