"""`run --hook`: what it records, and that the job notices nothing."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from rankwatch.model.evidence import JobEvidence
from rankwatch.sources.python.hook_records import parse_records
from support.pythons import conda_python
from support.reports import one_screen
from support.waiting import wait_until

full = pytest.mark.full
RELEASES = ["3.8", *(pytest.param(f"3.{n}", marks=full) for n in (9, 10, 12, 13, 14))]
SECRET = "hf_" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dE3f"
RAISES = f"""
import os, threading
def load():
    try:
        {{}}["weights"]
    except KeyError as error:
        raise ValueError("no access with {SECRET}") from error
thread = threading.Thread(target=lambda: 1 / 0, name="prefetch")
thread.start(), thread.join()
if not os.fork():
    raise OSError("in the child")
os.read(os.pipe()[0], 0), os.wait()
load()
"""
CRASHES = """
import ctypes, threading
def 崩溃():
    ctypes.string_at(8)
threading.Thread(target=threading.Event().wait, daemon=True).start()
崩溃()
"""
SHOWS_ITS_WORLD = """
import faulthandler, os, signal, sys
print(sys.path, getattr(sys.modules.get("sitecustomize"), "__file__", None))
print("threading" in sys.modules, sys.excepthook is sys.__excepthook__, faulthandler.is_enabled())
print(os.open("/dev/null", os.O_RDONLY), signal.getsignal(signal.SIGSEGV), flush=True)
import threading
for work in (sys.exit, lambda: 1 / 0):
    thread = threading.Thread(target=work, name="helper")
    thread.start(), thread.join()
raise KeyError("its own")
"""
OWN_HOOKS = """
import sys, threading
sys.excepthook = lambda kind, *_: print("own hook", kind)
threading.excepthook = lambda raised: print("own thread hook", raised.exc_type)
"""


@pytest.fixture
def host(host):
    (host.folder / "tmp").mkdir()
    host.environment["TMPDIR"] = str(host.folder / "tmp")
    return host


def hooked(host, *command, tier="procfs", **options):
    run = ["rankwatch", "run", "--hook", "--tier", tier, "--report", host.report_file, "--"]
    return host.start(*run, *command, **options)


def script(host, text):
    (host.folder / "train.py").write_text(text)
    return "train.py"


def members(host, job_id):
    return list(JobEvidence.from_dict(host.stored_evidence(job_id)).members.values())


def recorded(host, job):
    found = [
        each for member in members(host, host.report(job)["job"]["id"]) for each in member.recorded
    ]
    return sorted(found, key=lambda each: each.time)


def left_files(host):
    return list((host.folder / "tmp").rglob("*"))


@pytest.mark.parametrize("release", RELEASES)
def test_exceptions_of_the_main_thread_and_of_another(host, release):
    job = hooked(host, conda_python(release), script(host, RAISES))
    in_thread, *_, main = recorded(host, job)
    assert (in_thread.type, in_thread.thread) == ("ZeroDivisionError", "prefetch")
    assert (main.type, main.thread, main.earlier) == ("ValueError", None, ["KeyError: 'weights'"])
    assert (in_thread.script, main.script, main.from_the_top) == ("other_thread", "over", True)
    assert [(each.function, each.line) for each in main.frames] == [("load", 7), ("<module>", 13)]
    assert main.message.startswith("no access with") and SECRET not in main.message
    assert (job.wait(), left_files(host)) == (1, [])


@pytest.mark.parametrize("release", RELEASES)
def test_line_of_a_crash(host, release):
    job = hooked(host, conda_python(release), script(host, CRASHES))
    [rank] = members(host, host.report(job)["job"]["id"])
    crashed, other = rank.stacks
    assert (crashed.signal, crashed.is_main, other.signal) == (signal.SIGSEGV, True, 0)
    assert 0 < rank.exit.time - crashed.time < 10**10
    assert "train.py:4 in 崩溃" in one_screen(host)
    assert (job.wait(), "Fatal" in job.stderr) == (-signal.SIGSEGV, False)


def test_forked_child_has_records_of_its_own_and_a_living_rank_is_read(host):
    host.configure(sample_seconds=0.1)
    program = (
        "print(flush=True); import os, threading\n"
        "threading.Thread(target=os.read, args=[0, 1]).start()\n"
        "if os.fork(): raise KeyError('parent')\n"
        "threading.Thread(target=os.read, args=[0, 1]).start(); raise OSError('child')"
    )
    job = hooked(host, "python", script(host, program), stdin=subprocess.PIPE)
    job.read_line()

    def raised():
        found = [member for row in host.ask("jobs") for member in members(host, row["id"])]
        return {each.role: [one.type for one in each.recorded] for each in found if each.alive}

    wait_until(lambda: raised() == {"rank": ["KeyError"], "worker": ["OSError"]}, "both records")
    job.process.stdin.close()
    assert job.wait() == 1


@pytest.mark.parametrize(
    ("program", "types"),
    [
        pytest.param(f"{OWN_HOOKS}\nraise KeyError", ["KeyError"], id="its own excepthook"),
        pytest.param("import os\nwhile True: os.dup(0)", ["OSError"], id="no descriptor left"),
        pytest.param(
            "import code; code.InteractiveInterpreter().runsource('1 / 0')", [], id="caught"
        ),
        pytest.param("import os; os.closerange(3, 2000); [][0]", ["IndexError"], marks=full),
        pytest.param("def broken(:", ["SyntaxError"], marks=full),
    ],
)
def test_what_counts_as_uncaught(host, program, types):
    job = hooked(host, "prlimit", "--nofile=256", "python", script(host, program))
    assert [each.type for each in recorded(host, job)] == types


@pytest.mark.parametrize(
    ("own", "program"),
    [
        pytest.param(None, SHOWS_ITS_WORLD, id="no sitecustomize"),
        pytest.param(OWN_HOOKS, SHOWS_ITS_WORLD, id="its own hooks"),
        pytest.param("raise OSError('broken')", SHOWS_ITS_WORLD, id="broken", marks=full),
        pytest.param(
            None,
            "import faulthandler as f, os\nf.is_enabled() or f.enable(2, False)\nos.abort()",
            id="its own faulthandler",
        ),
    ],
)
@pytest.mark.parametrize("release", [None, *(pytest.param(r, marks=full) for r in ("3.8", "3.14"))])
def test_job_is_unchanged(host, own, program, release):
    (host.folder / "site").mkdir()
    if own:
        (host.folder / "site/sitecustomize.py").write_text(own)
    python = conda_python(release) if release else "python"
    command = ["sh", "-c", 'exec "$@" 2>&1', "sh", python, script(host, program)]
    env = {"PYTHONPATH": str(host.folder / "site")}
    jobs = host.start(*command, env=env), hooked(host, *command, env=env)
    # 3.14's faulthandler prints addresses.
    plain, watched = (
        (re.sub(rb"0x\w+", b"", job.process.stdout.read()), job.wait()) for job in jobs
    )
    assert watched == plain


def test_files_of_short_processes_go_and_the_job_outlives_run(host):
    host.configure(sample_seconds=0.1)
    program = (
        "import os\nfor _ in range(101): os.wait() if os.fork() else os._exit(0)\n"
        "print(os.environ['RANKWATCH_HOOK_FOLDER'], flush=True); input(); print('went on'); [][0]"
    )
    job = hooked(host, "python", script(host, program), stdin=subprocess.PIPE)
    folder = Path(job.read_line().strip())
    wait_until(lambda: len(os.listdir(folder)) == 1, "the children's files to be removed")
    job.process.kill()
    assert job.process.communicate(b"\n")[0] == b"went on\n"
    wait_until(lambda: not folder.exists(), "the folder to be removed")


@pytest.mark.parametrize("watcher", ["daemon", pytest.param("probes", marks=full)])
def test_it_is_not_loaded_where_nothing_would_read_it(host, watcher, request):
    if watcher == "daemon":
        host.start_daemon("--tier", "procfs")
    else:
        request.getfixturevalue("ebpf")
    ran = host.run("rankwatch", "run", "--hook", "--", "sh", "-c", "echo $PYTHONPATH")
    assert "hook" not in ran.stdout
    assert "--hook" not in ran.stderr


def test_records_are_bounded():
    frames = '  File "a.py", line 1, in f\n' * 2000
    raised = (
        f"\0raised {'9' * 18} {'n' * 9999}\nTraceback (most recent call last):\n{frames}E: x\n\0"
    )
    thread = f"Thread 0x{'f' * 16} (most recent call first):\n{frames.replace('1,', '1')}"
    exceptions, crash = parse_records(
        f"{raised * 20}Fatal Python error: Aborted\n{thread * 30}", 5, 7
    )
    assert (len(exceptions), exceptions[0].time, len(exceptions[0].thread)) == (16, 7, 400)
    assert (len(crash), len(crash[0].frames), len(exceptions[0].frames)) == (24, 256, 512)
    assert parse_records("\0raised x\0raised 1 \nnothing\0Fatal Python error: ?", 5, 7) == ([], [])
