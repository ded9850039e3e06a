"""`why --log` on the real output of real jobs."""

import json
import os
import signal
import subprocess

import pytest

from support.logs import SAMPLES, sample
from support.reports import root_cause, subject


def saved(host, text):
    path = host.folder / "job.log"
    path.write_text(text)
    return path


def without_records(host):
    return {"RANKWATCH_STATE_DIR": str(host.folder / "nothing")}


@pytest.mark.slow
@pytest.mark.full
def test_killed_torchrun_job_with_and_without_its_record(host, ebpf):
    job = host.watch(*host.torchrun("--wait-to-be-stopped"))
    pids = job.ready()
    os.kill(pids[1], signal.SIGKILL)
    recorded = host.report(job)
    log = saved(host, job.stderr)

    report = host.ask("why", "--log", log)
    assert report["job"]["id"] == recorded["job"]["id"]
    assert subject(report) == root_cause(report, "killed_by_process", pids[1])

    report = host.ask("why", "--log", log, env=without_records(host))
    root = root_cause(report, "unknown", pids[1])
    assert (root["rank"], root["signal"], root["confidence"]) == (1, "SIGKILL", "unknown")
    assert (report.keys(), root.keys()) == (recorded.keys(), recorded["root_cause"].keys())

    another_jobs = saved(host, job.stderr.replace(": -9", ": -11"))
    assert host.ask("why", "--log", another_jobs)["tier"] is None


@pytest.mark.slow
@pytest.mark.full
def test_record_corrects_a_log_that_blames_a_bystander(host, ebpf):
    job = host.watch(*host.torchrun("leave_slowly", "--exit-at-once"))
    pids = job.ready()
    os.kill(pids[1], signal.SIGUSR1)
    job.wait()
    assert f"local_rank: 0 (pid: {pids[0]})" in job.stderr
    assert subject(host.ask("why", "--log", saved(host, job.stderr)))["pid"] == pids[1]


def test_shells_line_is_answered_by_the_daemon(host, ebpf):
    host.start_daemon()
    script = ["bash", "-c", '"$@"; exit', "bash", *host.job("rank")]
    job = host.start(*host.job("launch"), 1, *script, env={"LC_ALL": "C"})
    victim = job.ready(1)[0]
    host.kill(victim)
    job.wait()
    root_cause(host.ask("why", "--log", saved(host, job.stderr)), "killed_by_process", victim)


def test_log_without_pids_is_matched_by_its_time(host, ebpf):
    call = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    (host.folder / "train.py").write_text("import os; os.kill(os.getpid(), 9)")
    job = host.watch("python", "-c", call, "python", "train.py")
    recorded = host.report(job)
    report = host.ask("why", "--log", saved(host, job.stderr))
    assert report["root_cause"] == recorded["root_cause"]

    another_jobs = saved(host, job.stderr.replace("train.py", "eval.py"))
    assert host.ask("why", "--log", another_jobs)["tier"] is None


def test_pipe_with_no_daemon_and_no_store(host):
    with subprocess.Popen(["cat", SAMPLES / "torchrun-record.log"], stdout=subprocess.PIPE) as cat:
        done = host.run("rankwatch", "why", "--log", "-", stdin=cat.stdout)
    assert done.stdout.startswith("Rank 2 (pid 4242) ran out of disk space.")
    assert not done.stderr
    assert not host.state.exists()


def test_broken_store_is_mentioned_and_the_log_still_explained(host):
    host.state.mkdir()
    (host.state / "rankwatch.db").write_text("not a database, " * 100)
    done = host.run("rankwatch", "why", "--log", SAMPLES / "lightning.log", "--json")
    root_cause(json.loads(done.stdout), "segfault", 4242)
    assert "rankwatch.db" in done.stderr


@pytest.mark.parametrize("text", ["", sample("healthy")], ids=["empty", "healthy"])
def test_log_with_no_failure_gets_one_line(host, text):
    done = host.run("rankwatch", "why", "--log", saved(host, text), check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "no failure found" in done.stderr


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["absent"], "No such file"),
        ([SAMPLES / "shell.log", "absent"], "No such file"),
        (["empty"], "is empty"),
        (["code"], "no file named like a log"),
        (["/bin/sh"], "binary file"),
    ],
)
def test_log_that_cannot_be_read(host, names, reason):
    (host.folder / "empty").mkdir()
    (host.folder / "code").mkdir()
    (host.folder / "code/train.py").write_text('print("Killed")')
    done = host.run("rankwatch", "why", "--log", *names, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert reason in done.stderr


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ('Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n', "ends within"),
        ("step 8 loss: nan\nstep 9 loss: nan\n", "NaN loss"),
        (sample("healthy"), "nothing shows that the error was fatal (AttributeError"),
    ],
)
def test_that_line_says_what_is_there(host, text, hint):
    assert hint in host.run("rankwatch", "why", "--log", saved(host, text), check=False).stderr


@pytest.mark.slow
def test_files_that_torchrun_writes_for_each_rank(host):
    program = "import os, time; time.sleep(60 * (os.environ['RANK'] == '0')); {}['labels']"
    (host.folder / "train.py").write_text(program)
    script = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --redirects 3 "
    script += "--log-dir logs/ranks train.py 2> logs/torchrun.err"
    host.run("sh", "-c", f"mkdir logs; {script}", check=False)
    root = host.ask("why", "--log", "logs", env=without_records(host))["root_cause"]
    assert (root["rank"], root["exception"]["type"]) == (1, "KeyError")
    assert "attempt_0/1/stderr.log" in " ".join(root["basis"])


def test_record_of_another_exception_is_not_the_answer(host, ebpf):
    (host.folder / "two.py").write_text("import sys\nraise eval(sys.argv[1])")
    host.watch("python", "two.py", "ValueError").wait()
    host.run("sh", "-c", "python two.py KeyError 2> two.log", check=False)
    assert host.ask("why", "--log", "two.log")["root_cause"]["exception"]["type"] == "KeyError"
