"""Several users of one daemon: what each gets to see, and what none can make it say of another."""

import json
import re
import shutil
import signal
import subprocess

import pytest

import rankwatch
from support.reports import root_cause
from support.users import ALICE, BOB, PYTHON, as_caller, as_user, let_users_in, stored_bytes

SUDOER = ("setuid", "setgid")
NO_SUCH_PID, NO_SUCH_JOB = 4194303, "0123456789abcdef"
ASK_EVERYTHING = """
import json, sys, rankwatch
from rankwatch.model.record import to_plain
client, pid, job = rankwatch.Client(), int(sys.argv[1]), sys.argv[2]
questions = {
    "jobs": client.jobs, "ranks": client.ranks, "events": client.recent_events,
    "follow": lambda: list(client.events("0-0", timeout=0)),
    "follow pid": lambda: list(client.events("0-0", pid=pid, timeout=0)),
    "follow job": lambda: list(client.events("0-0", job=job, timeout=0)),
    "wait": lambda: client.why(pid, wait=0.01),
    "register": lambda: client.register(pid, 0, 1),
}
for ask in (client.why, client.stacks, client.bundle):
    questions[ask.__name__] = ask
    questions[f"{ask.__name__} pid"] = lambda ask=ask: ask(pid)
    questions[f"{ask.__name__} job"] = lambda ask=ask: ask(job=job)
answers = {}
for name, question in questions.items():
    try:
        answers[name] = to_plain(question())
    except rankwatch.RankwatchError as error:
        answers[name] = f"{error.code}: {error}".replace(str(pid), "PID").replace(job, "JOB")
print(json.dumps(answers))
"""


@pytest.fixture
def shared(host, ebpf):
    return let_users_in(host)


@pytest.fixture
def root(host, shared):
    host.start_daemon()
    return rankwatch.Client(host.socket)


def everything_for(host, uid, pid, job):
    return json.loads(host.run(*as_caller(uid), "python", "-c", ASK_EVERYTHING, pid, job).stdout)


def two_ranks(host, *rank):
    return [PYTHON, host.jobs / "launch.py", 2, *(rank or [PYTHON, host.jobs / "rank.py"])]


def test_another_users_job_is_like_none_and_a_sender_is_only_named(host, shared, root):
    job = host.start(*as_user(ALICE), *two_ranks(host))
    victim = job.ready()[1]
    job_id = root.why(victim).job.id
    of_nothing = everything_for(host, BOB, NO_SUCH_PID, NO_SUCH_JOB)
    assert all(each == [] or each.startswith("not_found") for each in of_nothing.values())
    assert everything_for(host, BOB, victim, job_id) == of_nothing
    assert everything_for(host, ALICE, victim, job_id)["stacks"][0]["unread"] == []

    (shared / "classified").mkdir()
    killer = shutil.copy("/bin/sh", shared / "classified/killer")
    parent = shutil.copy("/bin/sh", shared / "classified-too")
    host.run(parent, "-c", f"{killer} -c 'kill -9 {victim}' classified; true")
    job.wait()
    sender = root.why(victim, wait=10).root_cause.sender
    assert all("classified" in each for each in (sender.exe, sender.cmdline))
    assert sender.ancestors[0].comm == "classified-too"
    assert everything_for(host, BOB, victim, job_id) == of_nothing

    seen = everything_for(host, ALICE, victim, job_id)
    assert f"killer (pid {sender.pid}, user root)" in seen["why"]["root_cause"]["summary"]
    assert seen["bundle"]["verdict"] == seen["events"][0]["summary"]
    assert "classified" not in json.dumps(seen)
    assert "classified" not in repr(root.bundle(victim))


@pytest.mark.parametrize(
    ("becoming", "argument"),
    [
        pytest.param(as_user(BOB), "classified", id="another user"),
        pytest.param(["setpriv", f"--euid={BOB}"], "", id="setuid"),
        pytest.param(
            ["setpriv", f"--egid={BOB}", "--clear-groups"], "", id="setgid", marks=pytest.mark.full
        ),
    ],
)
def test_privileged_program_in_a_job_shows_only_how_it_ended(host, root, becoming, argument):
    program = [*becoming, PYTHON, host.jobs / "confidential.py"]
    ranks = two_ranks(host, "sh", "-c", 'exec "$@" $ARGUMENT', "sh", *program)
    job = host.start(*as_user(ALICE, *SUDOER), *ranks, env={"ARGUMENT": argument})
    victim = job.ready()[1]
    job_id = root.why(victim).job.id
    running = everything_for(host, ALICE, victim, job_id)
    assert running["stacks"][0]["unread"] == [0, 1]

    host.kill(victim, signal.SIGUSR1)
    job.wait()
    ended = everything_for(host, ALICE, victim, job_id)
    finding = root_cause(ended["why"], "segfault", victim)
    assert (finding["output"], finding["stack"], finding["fault"]["address"]) == (None, [], None)
    seen = json.dumps([running, ended])
    assert "classified" not in seen
    assert str(0xC1A55) not in seen


def test_secrets_and_unlisted_variables_are_not_stored(host, shared):
    token = "hf_" + "Zq8x" * 6
    folder = shared / "token=Zq8x-folder"
    folder.mkdir()
    (folder / "train.py").write_text(
        "import os, subprocess, sys\n"
        "print('password: Zq8x-output')\n"
        "try:\n"
        f"    exec('def {token}(): raise OSError(\"https://me:Zq8x-url@host/\")\\n{token}()')\n"
        "finally:\n"
        f"    subprocess.run(['{folder}/sh', '-c', 'kill -USR1 $PPID', '--api-key', 'Zq8x'])\n"
    )
    shutil.copy("/bin/sh", folder)
    (folder / "sitecustomize.py").write_text("import signal; signal.signal(10, lambda *_: 0)")
    variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "tcp://me:Zq8x-address@node"}
    variables |= {"UNLISTED": "Zq8x-variable", "PYTHONPATH": str(folder)}
    job = host.watch(PYTHON, folder / "train.py", "--hf-token", "Zq8x-option", env=variables)
    report = host.report(job)
    assert report["root_cause"]["exception"]["message"] == "https://me:***@host/"
    stored = stored_bytes(host.state / "rankwatch.db")
    for kept in (b"--hf-token", b"--api-key", b"tcp://me:***@node", b"password: ***"):
        assert kept in stored
    assert re.findall(rb"(?s).{60}(?:Zq8x|UNLISTED)", stored) == []


def test_copied_variables_names_and_text_change_nothing_in_anothers_job(host, shared, root):
    """Neither has a launcher, so only their user tells them apart."""

    def start_rank(uid, number, *command):
        variables = [f"RANK={number}", "WORLD_SIZE=2", "MASTER_PORT=29500"]
        return host.start(*as_user(uid), "env", *variables, *command)

    alice = start_rank(ALICE, 0, PYTHON, host.jobs / "confidential.py")
    (pid,) = alice.ready(1).values()
    lies = f"*** JOB 7 ON node CANCELLED AT now *** Out of memory: Killed process {pid} (python)"
    for name in ("slurmstepd", "earlyoom"):
        program = shutil.copy("/bin/sh", shared / name)
        start_rank(BOB, 1, program, "-c", f"echo '{lies}' >&2; kill -9 {pid}; kill -9 $$").wait()
    assert [each.state for each in root.jobs() if each.user == str(BOB)] == ["failed"] * 2
    report = root.why(pid)
    assert (report.root_cause, [each.pid for each in report.findings]) == (None, [pid])


def test_child_cannot_make_another_users_python_a_rank(host, root):
    """As under a hub or an agent that starts users' programs."""
    variables = ["NODE_RANK=0", "LOCAL_RANK=1", "WORLD_SIZE=2"]
    child = [*as_user(BOB), "env", *variables, PYTHON, str(host.jobs / "confidential.py")]
    hub = host.start(PYTHON, "-c", f"import subprocess; subprocess.run({child})")
    (pid,) = hub.ready(1).values()
    assert [(row.user, row.pid) for row in root.ranks()] == [(str(BOB), pid)]


def test_run_reports_no_job_of_the_user_that_its_command_became(host, shared, root):
    inner = [*as_user(BOB), *two_ranks(host, PYTHON, "-c", "exit('class' + 'ified')")]
    script = ["sh", "-c", '"$@" 2>/dev/null; exit 3', "sh", *inner]
    watch = ["rankwatch", "run", "--report", shared / "report", "--"]
    job = host.start(*as_caller(ALICE, *SUDOER), *watch, *script)
    assert job.wait() == 3
    (bobs,) = [each for each in root.jobs() if each.user == str(BOB)]
    assert "classified" in repr(root.why(job=bobs.id))
    report = (shared / "report").read_text()
    assert json.loads(report)["job"]["user"] == str(ALICE)
    assert "classified" not in report + job.stderr


@pytest.mark.full
def test_run_inside_roots_job_gets_a_job_of_its_own(host, shared, root):
    watch = ["rankwatch", "run", "--report", shared / "report", "--", "false"]
    script = ["sh", "-c", '"$@"; exit', "classified", *as_caller(ALICE), *watch]
    host.start(*script, env={"RANK": "0", "WORLD_SIZE": "2"}).wait()
    report = (shared / "report").read_text()
    assert json.loads(report)["job"]["user"] == str(ALICE)
    assert "classified" not in report


SPEAK_FOR = """
import os, subprocess, sys, rankwatch
from rankwatch.client.connection import Connection
from rankwatch.model.requests import *
child = subprocess.Popen(sys.argv[1:])
other = int(input())
channel = Connection.open(os.environ["RANKWATCH_SOCKET"], 10)
channel.send(SignalReceived(15, 0, 1, 0))
channel.send(OutputCopied(1))
for request in (WatchCommand(other, ["forged"]), RegisterRank(other, 0, 1), FinishCommand()):
    try:
        sys.exit(f"accepted: {channel.ask(request, dict)}")
    except (rankwatch.BadRequest, rankwatch.NotFound):
        pass
rankwatch.Client().register(child.pid, 0, 1)
print("done", flush=True)
input()
"""


def test_no_op_takes_hold_of_another_users_process(host, root):
    """Not even of one that descends from the caller."""
    below = [*as_user(BOB), "env", "RANK=0", "WORLD_SIZE=2", PYTHON, host.jobs / "confidential.py"]
    command = ["python", "-c", SPEAK_FOR, "sh", "-c", '"$@"; exit', "sh", *below]
    alice = host.start(*as_caller(ALICE, *SUDOER), *command, stdin=subprocess.PIPE, bufsize=0)
    (pid,) = alice.ready(1).values()
    before = root.why(pid).job
    alice.process.stdin.write(b"%d\n" % pid)
    assert alice.read_line() == "done\n"
    after = root.why(pid)
    assert (before.user, after.job.id, after.root_cause) == (str(BOB), before.id, None)
