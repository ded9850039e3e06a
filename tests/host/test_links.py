"""Which of a job's errors is its cause: with wrappers, helpers, caught errors and restarts."""

import os
import signal
import textwrap

import pytest

from support.reports import functions, one_screen
from support.waiting import wait_until

PRELUDE = """
import ctypes, os, queue, signal, socket, subprocess, sys, threading, time, traceback
from progress import report

def steps(count, start=0):
    for step in range(start, start + count):
        print(f"step {step} loss 1.0", flush=True)
        time.sleep(0.12)

def sandbox(code):
    subprocess.run([sys.executable, "-S", "-c", "import time; time.sleep(0.2); " + code])
"""
SEGFAULT = "import ctypes; ctypes.string_at(8)"
GROUP = """
import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=TIMEOUT))
rank = dist.get_rank()

def train(count, each=lambda step: None):
    for step in range(count):
        each(step)
        dist.all_reduce(torch.ones(1000))
        rank or steps(1, step)
"""
TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


@pytest.fixture(params=["libbpf", "procfs"])
def tier(request):
    if request.param == "libbpf":
        request.getfixturevalue("ebpf")
    return request.param


def write(host, **programs):
    for name, text in programs.items():
        (host.folder / f"{name}.py").write_text(PRELUDE + textwrap.dedent(text))
    host.environment["PYTHONPATH"] = str(host.jobs)


def start(host, tier, script="exec python train.py", **programs):
    write(host, **programs)
    return host.watch("bash", "-c", script, tier=tier)


def outcome(host, tier, script="exec python train.py", **programs):
    """The report, and what `run` printed of it."""
    job = start(host, tier, script, **programs)
    report = host.report(job)
    return report, " ".join(job.stderr.partition("- rankwatch -")[2].split())


def in_a_group(text, timeout=60):
    return GROUP.replace("TIMEOUT", str(timeout)) + textwrap.dedent(text)


def verdict(report):
    root = report["root_cause"]
    return root["name"], root["cause"], root["exception"] and root["exception"]["type"]


def test_crash_that_steps_followed_is_shown_but_not_blamed(host, tier):
    train = f"steps(2); sandbox({SEGFAULT!r}); steps(3, 2); print('loss is nan'); sys.exit(1)"
    report, text = outcome(host, tier, train=train)
    assert verdict(report) == ("train.py", "diverged", None)
    assert report["job"]["other_error"]["survived"]
    assert '"loss is nan"' in text and "the job continued" in text


@pytest.mark.full
def test_crash_just_before_a_bare_exit_is_only_inferred(host, ebpf):
    report, text = outcome(host, "libbpf", train=f"sandbox({SEGFAULT!r}); os._exit(3)")
    assert (report["root_cause"]["cause"], report["root_cause"]["confidence"]) == (
        "segfault",
        "inferred",
    )
    assert "exited with status 3" in text


@pytest.mark.full
def test_traceback_long_before_a_bare_exit_is_a_hint(host, tier):
    train = """
        try: open('/absent.jpg')
        except OSError: traceback.print_exc()
        time.sleep(1); sys.exit(1)
    """
    report, _ = outcome(host, tier, train=train)
    assert verdict(report) == ("train.py", "exit_status", None)
    assert "FileNotFoundError" in report["job"]["other_error"]["summary"]


@pytest.mark.full
@pytest.mark.parametrize(
    "wrapper",
    ["subprocess.run(COMMAND, check=True)", "sys.exit(subprocess.run(COMMAND).returncode)"],
)
def test_python_wrapper_passes_its_trainers_exception_on(host, tier, wrapper):
    cli = wrapper.replace("COMMAND", "[sys.executable, 'train.py']")
    report, _ = outcome(host, tier, "exec python cli.py", cli=cli, train="steps(3); {}['labels']")
    assert verdict(report) == ("train.py", "python_exception", "KeyError")
    assert [each["role"] for each in report["findings"]] == ["rank"]


@pytest.mark.full
def test_later_failure_of_a_script_is_the_cause_and_the_earlier_is_shown(host, tier):
    programs = {"first": f"time.sleep(0.3); {SEGFAULT}", "second": "time.sleep(0.3); {}['labels']"}
    report, text = outcome(host, tier, "python first.py; python second.py; exit $?", **programs)
    assert verdict(report) == ("second.py", "python_exception", "KeyError")
    assert "Earlier first.py" in text


def test_retry_that_succeeds_is_told_with_the_failure(host, tier):
    train = "steps(3); os.path.exists('tried') or (open('tried', 'w'), {}['labels'])"
    report, text = outcome(host, tier, "until python train.py; do :; done", train=train)
    assert (report["job"]["state"], report["root_cause"]) == ("completed", None)
    assert [each["cause"] for each in report["job"]["past_failures"]] == ["python_exception"]
    assert "KeyError: 'labels' The job was restarted, and recovered." in text


@pytest.mark.full
def test_failed_run_of_a_sweep_is_told_although_the_next_went_well(host, tier):
    train = "steps(4); sys.argv[1] == 'a' and {}['labels']"
    report, text = outcome(host, tier, "for x in a b; do python train.py $x; done", train=train)
    assert report["root_cause"] is None
    assert "KeyError: 'labels' The script continued" in text


SCRIPTS = {
    "wrapper with an error of its own": ("python launch.py", "train.py"),
    "runs side by side": (
        "python train.py & p=$!; python other.py & wait $p || rc=1; wait; exit $rc",
        "train.py",
    ),
    "middle stage": ("python other.py; python train.py; python -c pass; true", "train.py"),
    "pkill after a helper failed": (
        "python helper.py & python other.py & wait -n; pkill -P $$; wait; exit 1",
        "helper.py",
    ),
    "monitor that prints steps": (
        "python monitor.py & trap 'kill -9 $!' EXIT; python other.py",
        None,
    ),
    "time box": (
        "timeout 1.5 python monitor.py; python -c 'import time; time.sleep(0.3)'; true",
        None,
    ),
}


@pytest.mark.full
@pytest.mark.parametrize(("script", "culprit"), SCRIPTS.values(), ids=SCRIPTS)
def test_script_with_several_programs(host, tier, script, culprit):
    programs = {
        "train": "steps(5); {}['labels']",
        "other": "steps(14)",
        "monitor": "steps(500)",
        "helper": "time.sleep(0.7); {}['port']",
        "launch": "if subprocess.call([sys.executable, 'train.py']): raise RuntimeError('failed')",
    }
    report, text = outcome(host, tier, script, **programs)
    if culprit:
        assert verdict(report) == (culprit, "python_exception", "KeyError")
    else:
        assert (report["root_cause"], text) == (None, "")


@pytest.mark.full
def test_failed_check_is_not_taken_for_a_server(host, tier):
    script = "python -c 'import time, absent'; python train.py; exit $?"
    train = "time.sleep(0.3); raise ConnectionRefusedError(111, 'Connection refused')"
    report, _ = outcome(host, tier, script, train=train)
    assert verdict(report) == ("train.py", "python_exception", "ConnectionRefusedError")


@pytest.mark.full
@pytest.mark.parametrize(("then", "said"), [("pass", "and recovered"), ("1 / 0", "not recover")])
def test_restart_is_told_with_the_first_failure(host, tier, then, said):
    train = f"""
        steps(3)
        if os.environ['TORCHELASTIC_RESTART_COUNT'] != '0': {then}
        elif os.environ['RANK'] == '1': {{}}['labels']
        else: time.sleep(60)
    """
    _, text = outcome(host, tier, f"exec {TORCHRUN} --max-restarts 1 train.py", train=train)
    assert "First failure: Rank 1" in text and "KeyError" in text and said in text


@pytest.mark.full
def test_script_that_stops_the_job_after_its_helper_failed(host, tier):
    programs = {
        "service": """
            while not os.path.exists('up'): time.sleep(0.05)
            raise ValueError('context length')
        """,
        "train": "time.sleep(1); open('up', 'w'); time.sleep(60)",
    }
    script = f"python service.py & s=$!; {TORCHRUN} train.py & wait $s; kill $!; wait; exit 1"
    report, _ = outcome(host, tier, script, **programs)
    assert verdict(report) == ("service.py", "python_exception", "ValueError")


def test_daemon_takes_no_helper_that_was_cleaned_up_for_a_failure(host, ebpf):
    host.start_daemon()
    write(host, server="report('up'); time.sleep(60)", train="report('go'); signal.pause()")
    script = "python server.py & python train.py; kill -9 $!; wait"
    job = host.start("bash", "-c", script)
    (server,) = job.expect("up").values()
    (trainer,) = job.expect("go").values()
    host.await_report(server["pid"], lambda report: report["job"]["state"] == "running")
    os.kill(trainer["pid"], signal.SIGKILL)
    job.wait()
    assert host.await_report(server["pid"], lambda report: report["final"])["root_cause"] is None


@pytest.mark.full
def test_child_that_died_with_its_thread_is_blamed(host, ebpf):
    train = """
        import multiprocessing
        ours, theirs = multiprocessing.Pipe()
        def work():
            ctypes.CDLL(None).prctl(1, 9); theirs.send(0); time.sleep(60)
        def start():
            multiprocessing.get_context('fork').Process(target=work).start()
            theirs.close(); ours.recv()
        thread = threading.Thread(target=start); thread.start(); thread.join()
        ours.recv()
    """
    report, _ = outcome(host, "libbpf", train=train)
    assert verdict(report) == ("a worker of the job", "parent_death", None)


@pytest.mark.full
@pytest.mark.parametrize("kill", ["os.system('kill -9 $PPID')", "sandbox(KILL)"])
def test_signal_of_its_own_child_comes_from_the_job(host, ebpf, kill):
    train = kill.replace("KILL", "'import os; os.kill(os.getppid(), 9)'")
    report, text = outcome(host, "libbpf", train=train)
    assert report["root_cause"]["reason"] == "kill.own_job"
    assert "a part of the job itself" in text


@pytest.mark.full
def test_exception_keeps_its_point_and_what_it_wraps(host, tier):
    train = """
        time.sleep(0.3)
        try: open('/absent.bin')
        except OSError as error:
            raise RuntimeError('[/build/load.cc:41] Error(s) in loading:\\n\\tbad size') from error
    """
    report, text = outcome(host, tier, train=train)
    assert "raised RuntimeError: Error(s) in loading: bad size" in text
    assert "first exception: FileNotFoundError" in text and "/build" not in text
    assert report["root_cause"]["wrapped_exception"]["type"] == "FileNotFoundError"


@pytest.mark.full
def test_lone_script_that_stops_making_steps_is_stalled(host, tier):
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    job = start(host, tier, train="steps(15); report('ready'); queue.Queue().get()")
    (pid,) = job.ready(1).values()
    stall = host.await_report(pid, lambda report: report["job"]["stall"])["job"]["stall"]
    assert stall["cause"] == "hang_blocked"


@pytest.mark.full
def test_why_says_which_job_and_that_a_newer_one_runs(host, tier):
    failed, _ = outcome(host, tier, train="1 / 0")
    job = start(host, tier, train="report('ready'); signal.pause()")
    (pid,) = job.ready(1).values()
    newer = host.await_report(pid, lambda report: report)["job"]["id"]
    text = one_screen(host)
    assert f"Job {failed['job']['id']} failed " in text
    assert f"A newer job is running: rankwatch why --job {newer}" in text


@pytest.mark.full
def test_rank_that_raised_and_cannot_exit(host, tier):
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    train = """
        threading.Thread(target=threading.Event().wait).start()
        report('ready')
        train(20, lambda step: rank and step == 8 and {}['labels'])
    """
    job = start(host, tier, f"exec {TORCHRUN} train.py", train=in_a_group(train))
    pids = job.ready()
    report = host.await_report(pids[1], lambda report: report["root_cause"])
    assert verdict(report) == ("rank 1", "python_exception", "KeyError")
    host.await_report(pids[1], lambda report: "thread" in report["root_cause"]["basis"][-1])


@pytest.mark.full
def test_rank_that_waits_for_data_shows_its_workers_stack(host, tier):
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    train = """
        def read_remote(): ours, theirs = socket.socketpair(); ours.recv(1)
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 40
            def __getitem__(self, index): return read_remote() if rank and index == 20 else 1
        rows = iter(torch.utils.data.DataLoader(Rows(), num_workers=1))
        report('ready')
        train(40, lambda step: next(rows))
    """
    job = start(host, tier, f"exec {TORCHRUN} train.py", train=in_a_group(train))
    pids = job.ready()
    stalled = host.await_report(
        pids[1], lambda report: "read_remote" in str(report["job"]["stall"])
    )
    (worker,) = filter(None, (each["stuck_worker"] for each in stalled["findings"]))
    assert functions(worker)[0] == "read_remote"
    wait_until(lambda: "read_remote" in host.run("rankwatch", "stacks").stdout, "its stack")


IN_A_GROUP = {
    "timeout that was caught": (
        """
        try: train(9, lambda step: rank and step == 6 and time.sleep(60))
        except RuntimeError: print('giving up', flush=True); os._exit(1)
        """,
        ("rank 1", "hang_blocked", None),
    ),
    "error that was logged before it blocked": (
        """
        try: train(9, lambda step: rank and step == 6 and {}['labels'])
        except KeyError: traceback.print_exc(); threading.Event().wait()
        """,
        ("rank 1", "python_exception", "KeyError"),
    ),
    "error before a barrier in finally": (
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try: train(9, lambda step: rank and step == 6 and {}['labels'])
        finally: dist.barrier()
        """,
        ("rank 1", "python_exception", "KeyError"),
    ),
    "one rank leaves early": (
        """
        import atexit, select
        pids = [None, None]; dist.all_gather_object(pids, os.getpid())
        # If rank 0 exits first, torchrun's SIGTERM replaces rank 1's status.
        rank or atexit.register(select.select, [os.pidfd_open(pids[1])], [], [])
        train(9 - rank); dist.destroy_process_group()
        """,
        ("rank 0", "peer_lost", "RuntimeError"),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize(("train", "expected"), IN_A_GROUP.values(), ids=IN_A_GROUP)
def test_ranks_of_a_real_group(host, tier, train, expected):
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    report, _ = outcome(host, tier, f"exec {TORCHRUN} train.py", train=in_a_group(train, 8))
    assert verdict(report) == expected


@pytest.mark.full
def test_counts_show_who_never_arrived_before_any_stall(host, ebpf):
    train, expected = IN_A_GROUP["timeout that was caught"]
    report, _ = outcome(host, "libbpf", f"exec {TORCHRUN} train.py", train=in_a_group(train, 5))
    assert verdict(report) == expected


@pytest.mark.full
def test_collectives_of_different_sizes_are_told_in_gloos_words(host, tier):
    train = "train(9, lambda step: not rank and step == 6 and dist.all_reduce(torch.ones(2)))"
    report, text = outcome(host, tier, f"exec {TORCHRUN} train.py", train=in_a_group(train))
    assert report["root_cause"]["cause"] == "hang_mismatch"
    assert "op.preamble.length" in text


@pytest.mark.full
def test_spawned_ranks_exception_has_its_own_line(host, tier):
    train = """
        import torch.multiprocessing
        def main(rank): time.sleep(60 * (1 - rank)); {}['labels']
        if __name__ == '__main__': torch.multiprocessing.spawn(main, nprocs=2)
    """
    report, _ = outcome(host, tier, train=train)
    assert verdict(report) == ("rank 1", "python_exception", "KeyError")
    assert functions(report["root_cause"])[0] == "main"


@pytest.mark.full
def test_rank_that_is_stuck_at_its_exit(host, tier):
    train = """
        import select
        pids = [None, None]; dist.all_gather_object(pids, os.getpid())
        other = os.pidfd_open(pids[0])
        def monitor():
            select.select([other], [], [])
            time.sleep(5)
            os.write(2, b"[rank1]:ProcessGroupNCCL's watchdog got stuck for 480 seconds\\n")
            os.abort()
        train(3)
        if rank: threading.Thread(target=monitor).start(); threading.Event().wait()
        dist.destroy_process_group()  # or a thread of gloo can abort the exit
    """
    report, text = outcome(host, tier, f"exec {TORCHRUN} train.py", train=in_a_group(train))
    assert report["root_cause"]["reason"] == "group.stuck_at_exit", text


def test_exception_before_a_slow_exit_handler(host, tier):
    train = """
        import atexit
        def finish(): time.sleep(2); print("wandb: synced", file=sys.stderr); time.sleep(0.6)
        atexit.register(finish)
        steps(2); {}['labels']
    """
    report, _ = outcome(host, tier, train=train)
    assert verdict(report) == ("train.py", "python_exception", "KeyError")


def test_reason_is_kept_although_a_peer_prints_one_more_step(host, tier):
    train = """
        if os.environ["RANK"] == "1":
            open("turn").read(); print("loss is nan, stopping", flush=True)
            open("turn", "w").close(); open("back").read(); sys.exit(1)
        steps(3); open("turn", "w").close(); open("turn").read()
        print("step 3 loss 1.0", flush=True); open("back", "w").close(); signal.pause()
    """
    script = f"mkfifo turn back; exec python {host.jobs}/launch.py 2 python train.py"
    report, _ = outcome(host, tier, script, train=train)
    assert verdict(report)[:2] == ("rank 1", "diverged")
