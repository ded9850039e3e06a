"""`--on-event` and the daemon's `on_event`, with the manual's recipes."""

import json
import os
import re
import signal
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.machine import CHECKOUT
from support.reports import root_cause


def run_with(host, hook, *command, **options):
    run = ["rankwatch", "run", "--report", host.report_file, "--on-event", hook, "--"]
    return host.start(*run, *command, **options)


def events_in(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.usefixtures("ebpf")
@pytest.mark.parametrize("daemon", [False, True])
def test_each_death_of_the_command_is_handed_over_once(host, daemon):
    if daemon:
        host.start_daemon()
    inner = " ".join(map(str, host.toy_job("--wait-to-be-stopped")))
    job = run_with(host, "cat >> events", "sh", "-c", f"{inner}; read line; {inner}", stdin=-1)
    first = job.ready()[1]
    os.kill(first, signal.SIGKILL)
    if daemon:
        assert host.watch("sh", "-c", "exit 9").wait() == 9  # another command's
    job.process.stdin.close()
    second = job.ready(4)[1]
    os.kill(second, signal.SIGKILL)
    assert job.wait() == 1
    events = events_in(host.folder / "events")
    assert sorted((each["kind"], each["pid"]) for each in events) == sorted(
        [("death", first), ("death", second)]
    )


def test_command_that_fails_changes_nothing_for_the_job(host):
    hook = "grep SigBlk /proc/self/status; echo $RANKWATCH_EVENT $RANKWATCH_CAUSE; exit 7"
    job = run_with(host, hook, "sh", "-c", "exit 4")
    assert (job.wait(), job.process.stdout.read()) == (4, b"")
    # The command runs while the report is printed, which can come between its lines.
    assert "SigBlk:\t0000000000000000\n" in job.stderr
    assert "death exit_status\n" in job.stderr
    assert "the on-event command for a death event ended with status 7" in job.stderr


def test_webhook(host):
    posted = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Chat) as chat:
        hook = f"python {CHECKOUT}/examples/webhook.py http://127.0.0.1:{chat.server_port}"
        script = "raise KeyError('<!channel> $(touch owned)')"
        job = run_with(host, hook, "python", "-c", script, env={"no_proxy": "*"})
        chat.handle_request()
        assert job.wait() == 1
    assert "KeyError: '&lt;!channel&gt; $(touch owned)'" in posted[0]["text"]
    assert not (host.folder / "owned").exists()


@pytest.mark.full
def test_end_my_job_when_it_hangs(host):
    manual = (CHECKOUT / "docs/events.md").read_text()
    (recipe,) = re.findall(r"--on-event '(.*kill.*)'", manual)
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    job = run_with(host, recipe, *host.toy_job("sleep", program="hanging"))
    pids = job.ready()
    root_cause(host.report(job), "hang_blocked", pids[1])


def test_daemons_setting(host):
    os.mkfifo(host.folder / "events")
    host.configure(on_event="cat > events")
    host.start_daemon()
    job = host.start(*host.toy_job("--wait-to-be-stopped"))
    pids = job.ready()
    host.await_ranks(2)
    os.kill(pids[1], signal.SIGKILL)
    (event,) = events_in(host.folder / "events")
    assert (event["kind"], event["pid"], event["rank"]) == ("death", pids[1], 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's command could harm others")
def test_root_runs_no_command_that_others_can_change(host):
    host.configure(on_event="true")
    (host.folder / "config.toml").chmod(0o666)
    refused = host.run("rankwatch", "daemon", "--under", os.getpid(), check=False)
    assert (refused.returncode, "everyone can write to" in refused.stderr) == (2, True)


def test_request_to_stop_ends_the_wait_for_the_command(host):
    hook = "echo hooked >&2; exec sleep 600"
    run = ["rankwatch", "run", "--on-event", hook, "--", "sh", "-c", "exit 3"]
    job = host.start(*run, stderr=subprocess.STDOUT)
    shown = ""
    while "hooked" not in shown or "status 3" not in shown:
        shown += job.read_line()
    job.process.terminate()
    assert b"did not finish 1 event" in job.process.stdout.read()
    assert job.wait() == 3
