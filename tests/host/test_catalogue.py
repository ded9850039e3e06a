"""Each cause that needs no guest, and what the answer says besides."""

import os
import signal
import subprocess

import pytest

from support.catalogue import CATALOGUE, small_tmpfs
from support.reports import functions, one_screen, rank, root_cause

pytestmark = pytest.mark.usefixtures("ebpf")


@pytest.mark.parametrize(
    "scenario", [each for each in CATALOGUE if not each.kernel], ids=lambda each: each.name
)
def test_cause(host, scenario):
    watch = ["rankwatch", "run", "--report", host.report_file, "--"]
    job, _, culprit = scenario.play(host, host.toy_job, watch)
    report = host.report(job)
    root = root_cause(report, scenario.cause, culprit)
    assert root["ruled_out"]
    assert root["stack"] or root["role"] == "launcher" or "log_go_on" in scenario.options
    assert rank(report, 0)["caused_by"] == root["id"]
    assert scenario.says in one_screen(host)


def act(host, *options, wrapper=(), **settings):
    job = host.watch(*wrapper, *host.toy_job(*options), **settings)
    pids = job.ready()
    os.kill(pids[1], signal.SIGUSR1)
    return job, pids


@pytest.mark.parametrize("action", ["log_and_go_on", "raise_in_thread"])
def test_traceback_that_was_survived_is_no_cause(host, action):
    job, pids = act(host, action)
    job.expect("survived")
    os.kill(pids[1], signal.SIGKILL)
    root = root_cause(host.report(job), "killed_by_process", pids[1])
    assert root["exception"] is None
    assert "ValueError: the batch has 7 columns, not 8" in root["output"]


@pytest.mark.parametrize("stderr", ["terminal", "pipe", "file", "nothing"])
def test_exception_is_seen_under_the_daemon_wherever_stderr_leads(host, stderr):
    host.start_daemon()
    master, terminal = os.openpty()
    targets = {"terminal": terminal, "pipe": subprocess.PIPE, "nothing": subprocess.DEVNULL}
    job = host.start(
        *host.toy_job("raise_error"), **({"stderr": targets[stderr]} if stderr in targets else {})
    )
    pids = job.ready()
    os.kill(pids[1], signal.SIGUSR1)
    job.wait()
    os.close(master), os.close(terminal)
    root = root_cause(host.ask("why"), "python_exception", pids[1])
    assert root["exception"] == {"type": "ValueError", "message": "the batch has 7 columns, not 8"}
    assert (functions(root), root["confidence"]) == (["raise_error", "<module>"], "observed")


def test_exception_that_is_printed_after_its_peers(host):
    job, pids = act(host, "clean_up_and_raise", env={"NO_TEARDOWN": "1"})
    host.await_exit(pids[0])
    os.kill(pids[1], signal.SIGUSR2)
    report = host.report(job)
    assert root_cause(report, "python_exception", pids[1])["id"] == rank(report, 0)["caused_by"]


def test_ranks_with_the_same_bug_do_not_blame_each_other(host):
    job = host.watch(*host.toy_job("raise_error", "--steps", 5), env={"NO_TEARDOWN": "1"})
    report = host.report(job)
    assert [rank(report, number)["cause"] for number in (0, 1)] == ["python_exception"] * 2


def test_output_is_bounded_masked_and_harmless(host):
    script = (
        "import sys\n"
        "for n in range(50_000): print('line', n, 'x' * 50, file=sys.stderr)\n"
        "print('y' * 100_000, file=sys.stderr)\n"
        "raise KeyError('\\x1b]0;owned\\x07 HF_TOKEN=abc123secret')"
    )
    report = host.report(host.watch("python", "-c", script.replace("abc123", "abc' + '123")))
    root = report["root_cause"]
    assert root["exception"]["type"] == "KeyError"
    assert sum(map(len, root["output"])) < 2000
    assert "abc123" not in f"{report}{host.stored_evidence(report['job']['id'])}"
    assert "\x1b" not in host.run("rankwatch", "why").stdout


def test_step_is_read_from_another_ranks_bar_and_recognised_again(host):
    script = (
        "import os, signal, sys, tqdm\n"
        "if os.environ['RANK'] == '0':\n"
        "    bar = tqdm.tqdm(total=10_000, initial=4120)\n"
        "    [bar.refresh() for bar in [tqdm.tqdm(total=9, desc='Evaluating')]]\n"
        "import peers; peers.join().step()\n"
        "os.environ['RANK'] == '1' and os.kill(os.getpid(), 9)\n"
        "signal.pause()"
    )
    for _ in range(2):
        job = host.watch(
            *host.job("launch"), 2, "python", "-c", script, env={"PYTHONPATH": str(host.jobs)}
        )
        root = host.report(job)["root_cause"]
    assert (root["rank"], root["step"]) == (1, {"number": 4120, "total": 10_000})
    answer = one_screen(host)
    assert "step 4,120/10,000" in answer
    assert "2 times, always at step 4,120" in answer


def test_what_a_job_leaves_behind(host):
    script = (
        "import os, signal\n"
        "from progress import report\n"
        "open('/dev/shm/batches', 'wb', buffering=0).write(bytes(1 << 20))\n"
        "checkpoint = open('model.safetensors', 'wb', buffering=0); checkpoint.write(bytes(2048))\n"
        "if (worker := os.fork()) == 0: os.closerange(0, 64); signal.pause()\n"
        "report('ready', worker=worker); signal.pause()"
    )
    private = small_tmpfs("/dev/shm")(host)
    older = [
        "sh",
        "-c",
        'echo x > /dev/shm/older; touch -d yesterday /dev/shm/older; exec "$@"',
        "sh",
    ]
    watch = ["rankwatch", "run", "--report", host.report_file, "--"]
    job = host.start(
        *private, *older, *watch, "python", "-c", script, env={"PYTHONPATH": str(host.jobs)}
    )
    ready = job.expect("ready")[-1]
    os.kill(ready["pid"], signal.SIGKILL)
    left = host.report(job)["job"]
    assert [each["pid"] for each in left["leftovers"]["processes"]] == [ready["worker"]]
    assert left["leftovers"]["files"] == [{"path": "/dev/shm/batches", "size": 1 << 20}]
    path = str(host.folder / "model.safetensors")
    assert left["unfinished_checkpoint"] == {"path": path, "size": 2048, "rank": None}
    assert "do not resume from it" in " ".join(job.stderr.split())


def test_end_of_a_pid_namespaces_init(host):
    init = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", '"$@" & read line', "sh"]
    job = host.watch(*init, *host.toy_job(), stdin=subprocess.PIPE)
    job.ready()
    job.process.stdin.close()
    report = host.report(job)
    assert [each["cause"] for each in report["findings"]] == ["container_stop"] * 3
    assert "the init process of its container, sh, ended" in report["root_cause"]["summary"]


def test_hangup_that_a_shell_passes_on(host):
    host.start_daemon()
    master, slave = os.openpty()
    job = host.start(
        "setsid", "--ctty", "--wait", "bash", "--norc", "-i", stdin=slave, stderr=slave
    )
    os.write(master, f"{' '.join(map(str, host.toy_job('--wait-to-be-stopped')))} &\n".encode())
    job.ready()
    launcher = job.launcher
    os.close(slave), os.close(master)
    host.await_exit(launcher)
    root_cause(host.ask("why"), "terminal_hangup", launcher)


def test_cuda_out_of_memory(host):
    """No GPU is needed to raise what PyTorch raises."""
    message = (
        "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 3 has a total capacity of 23.64 GiB "
        "of which 310.00 MiB is free. Of the allocated memory 21.20 GiB is allocated by "
        "PyTorch, and 1.10 GiB is reserved by PyTorch but unallocated."
    )
    script = f"def evaluate(): raise RuntimeError({message!r})\nevaluate()"
    root = host.report(host.watch("python", "-c", script))["root_cause"]
    assert root["cause"] == "cuda_oom"
    figures = "GPU 3: 1.50 GiB requested, 310.00 MiB free, 23.64 GiB in total, 21.20 GiB"
    assert figures in root["summary"]
    assert "evaluation batch size" in root["advice"][0]


def test_rank_that_has_raised_and_is_stuck_on_its_way_out(host):
    host.start_daemon()
    script = (
        "import atexit, signal, progress\n"
        "atexit.register(signal.pause), atexit.register(print, flush=True)\n"
        "progress.report('ready'), 1 / 0"
    )
    job = host.watch("python", "-c", script, env={"PYTHONPATH": str(host.jobs)})
    pid = job.ready(1)[-1]
    job.read_line()
    assert root_cause(host.ask("why", pid), "python_exception", pid)["exit"] is None


def test_secret_that_a_long_write_cuts_in_two_is_dropped(host):
    script = (
        "import os; os.write(1, b'x' * 3000 + b' token=' + b'ab' * 600 + b'\\nlast\\n'); exit(2)"
    )
    assert host.report(host.watch("python", "-c", script))["root_cause"]["output"] == [
        "x" * 500,
        "last",
    ]


LONG = "RuntimeError('Error(s) in loading state_dict:\\n' + 'missing layer, ' * 5000)"
WITH_RANK = (
    "import sys, traceback\n"
    "sys.excepthook = lambda *e: sys.stderr.write(''.join("
    "f'[rank0]: {line}\\n' for line in ''.join(traceback.format_exception(*e)).splitlines()))\n"
)
AT_EXIT = (
    "import atexit, ctypes, sys, traceback\n"
    "def clean_up():\n"
    "    try: 1 / 0\n"
    "    except Exception: traceback.print_exc()\n"
    "    {}\n"
    "atexit.register(clean_up)\n"
)
FULL_LOG = (
    "import os\ntry: os.write(os.open('/dev/full', os.O_WRONLY), b'x')\nexcept OSError: pass\n"
)
CRASHED_HELPER = (
    "import subprocess, time\n"
    "subprocess.run(['python', '-c', 'import ctypes; ctypes.string_at(8)']); time.sleep(1.1)\n"
)


@pytest.mark.parametrize(
    ("script", "cause", "exception"),
    [
        pytest.param(f"raise {LONG}", "python_exception", "RuntimeError", id="long message"),
        pytest.param(
            f"{WITH_RANK}raise {LONG}", "python_exception", "RuntimeError", id="in one write"
        ),
        pytest.param(
            "import sys; sys.stderr = sys.stdout; {}[0]",
            "python_exception",
            "KeyError",
            id="on stdout",
        ),
        pytest.param(
            AT_EXIT.format("ctypes.string_at(8)"), "segfault", None, id="exit handler, crash"
        ),
        pytest.param(
            AT_EXIT.format("pass") + "sys.exit(1)", "exit_status", None, id="exit handler, status"
        ),
        pytest.param(
            FULL_LOG + "open('/dev/shm/no/such')",
            "python_exception",
            "FileNotFoundError",
            id="survived refusal",
        ),
        pytest.param(
            CRASHED_HELPER + "{}[0]", "python_exception", "KeyError", id="tolerated helper"
        ),
        pytest.param(
            "try: raise RuntimeError('CUDA out of memory')\nexcept Exception: retry()",
            "python_exception",
            "NameError",
            id="bug in a handler",
        ),
    ],
)
def test_which_error_ended_it(host, script, cause, exception):
    # Whether a traceback was printed by the script or after it is read from the interpreter.
    held = f"import progress; progress.report('ready'); input()\n{script}"
    job = host.watch(
        "python", "-c", held, stdin=subprocess.PIPE, env={"PYTHONPATH": str(host.jobs)}
    )
    job.ready(1)
    job.process.communicate(b"\n")
    root = host.report(job)["root_cause"]
    assert (root["cause"], root["exception"] and root["exception"]["type"]) == (cause, exception)


def test_command_that_drops_privileges_keeps_its_evidence(host):
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    root = host.report(host.watch(*nobody, "sh", "-c", "sleep 0; echo no licence >&2; exit 4"))[
        "root_cause"
    ]
    assert root["output"] == ["no licence"]


def test_rank_is_not_crowded_out_by_its_workers_output(host):
    script = (
        "import subprocess as s\n"
        "chatty = ['sh', '-c', 'echo >&2; echo; exec cat']\n"
        "workers = [s.Popen(chatty, stdin=s.PIPE, stdout=s.PIPE, bufsize=0) for _ in range(520)]\n"
        "[each.stdout.read(1) and each.stdout.close() for each in workers], 1 / 0"
    )
    raised = ["prlimit", "--nofile=4096", "python", "-c", script]
    assert host.report(host.watch(*raised))["root_cause"]["cause"] == "python_exception"


def test_setting_that_leaves_system_calls_alone(host):
    (host.folder / "config.toml").write_text("system_calls = false")
    job = host.watch("python", "-c", "1 / 0", env={"RANKWATCH_CONFIG": "config.toml"})
    root = host.report(job)["root_cause"]
    assert (root["cause"], root["output"]) == ("exit_status", None)
    assert "nothing was seen" in root["missing"][0]
