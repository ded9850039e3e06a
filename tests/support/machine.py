"""Runs commands on this machine or in the guest, and follows what test jobs report."""

import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from rankwatch import Client
from rankwatch.store import Store
from support.loopback import on_loopback
from support.probe_maps import await_interpreter
from support.processes import state_of
from support.waiting import wait_until

CHECKOUT = Path(__file__).resolve().parents[2]
JITTER = CHECKOUT / "tests/support/jitter" if "JITTER" in os.environ else None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Started:
    """A command in the background."""

    def __init__(self, machine, argv, **options):
        self._machine = machine
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        options = {"stdin": subprocess.DEVNULL, "stderr": self.errors, **options}
        self.process = subprocess.Popen(argv, stdout=subprocess.PIPE, **options)
        self.pid = self.process.pid
        self.events = []

    def read_line(self):
        line = self.process.stdout.readline().decode(errors="replace")
        assert line, f"it ended early, with {self.process.wait()}:\n{self.stderr}"
        return line

    def expect(self, event, count=1):
        """Waits until `count` such events have been reported in all; the latest by rank."""
        while len(matching := [each for each in self.events if each["event"] == event]) < count:
            line = self.read_line()
            if reported := re.search(r'{"event".*}', line):  # a launcher may add a prefix
                self.events.append(json.loads(reported[0]))
                self._machine.note_reported(self.events[-1])
        return {each["rank"]: each for each in matching}

    def ready(self, count=2):
        """The ranks' pids."""
        return {rank: each["pid"] for rank, each in self.expect("ready", count).items()}

    @property
    def launcher(self):
        return self.expect("launched")[-1]["pid"]

    def await_line(self, text):
        """Reads up to the first line with this text, and returns that."""
        return next(line for line in iter(self.read_line, None) if text in line)

    def wait(self):
        return self.process.wait()

    @property
    def stderr(self):
        return os.pread(self.errors.fileno(), 1 << 24, 0).decode(errors="replace")


class Machine:
    def start(self, *argv, env=None, **options):
        raise NotImplementedError

    def note_reported(self, event):
        pass

    def run(self, *argv, check=True, **options):
        started = self.start(*argv, **options)
        output = started.process.communicate()[0].decode(errors="replace")
        errors = started.stderr
        started.errors.close()
        assert not check or started.wait() == 0, f"{argv}: {output}{errors}"
        return subprocess.CompletedProcess(argv, started.wait(), output, errors)

    def ask(self, *arguments, **options):
        return json.loads(self.run("rankwatch", *arguments, "--json", **options).stdout)

    def await_report(self, pid, condition):
        """For what the daemon finds by sampling."""

        def fitting_report():
            asked = self.run("rankwatch", "why", pid, "--json", check=False)
            report = asked.returncode == 0 and json.loads(asked.stdout)
            return report and condition(report) and report

        return wait_until(fitting_report, f"the report on pid {pid} to meet its condition")

    def job(self, name):
        return ["python", f"{self.jobs}/{name}.py"]

    def toy_job(self, *options, ranks=2, program="rank"):
        return [*self.job("launch"), ranks, *self.job(program), *options]

    def torchrun(self, *options, ranks=2, program="rank", launcher_options=()):
        script = f"{self.jobs}/{program}.py"
        return [
            "torchrun",
            "--standalone",
            "--nproc-per-node",
            ranks,
            *launcher_options,
            script,
            *options,
        ]


class Host(Machine):
    """Watches only what it starts, with a socket and a store of its own."""

    jobs = CHECKOUT / "tests/jobs"

    def __init__(self, folder):
        self.folder = folder
        self.socket, self.state = folder / "socket", folder / "state"
        self.report_file = folder / "report.json"
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RANKWATCH_SOCKET": str(self.socket),
            "RANKWATCH_STATE_DIR": str(self.state),
            "RANKWATCH_CONFIG": os.devnull,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this means loopback
            "HF_HUB_OFFLINE": "1",
            # Otherwise gloo can read the previous attempt's addresses after a restart.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
        self._started = []
        self._pidfds = {}
        self._idle, self._ports = [], 0

    def start(self, *argv, env=None, **options):
        argv = [each if isinstance(each, bytes) else str(each) for each in argv]
        options = {"start_new_session": True, "cwd": self.folder, **options}
        env = on_loopback(self.environment | (env or {}))
        if JITTER:
            env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), str(JITTER)]))
        self._started.append(Started(self, argv, env=env, **options))
        return self._started[-1]

    def watch(self, *command, tier=None, **options):
        forced = ["--tier", tier] if tier else []
        return self.start(
            "rankwatch", "run", "--report", self.report_file, *forced, "--", *command, **options
        )

    def report(self, started):
        started.wait()
        assert self.report_file.exists(), started.stderr
        return json.loads(self.report_file.read_text())

    def start_daemon(self, *options, under=None, inside=(), altered_by=None):
        """`altered_by` is Python that runs in the daemon first."""
        altered = f"{altered_by}\nimport sys, rankwatch.cli\nrankwatch.cli.main(sys.argv[1:])"
        daemon = self.start(
            *inside,
            *(["python", "-c", altered] if altered_by else ["rankwatch"]),
            "daemon",
            "--under",
            under or os.getpid(),
            *options,
            stderr=subprocess.STDOUT,
        )
        daemon.greeting = ""
        while "listening on" not in daemon.greeting:
            daemon.greeting += daemon.read_line()
        return daemon

    @property
    def client(self):
        return Client(self.socket, timeout=120)

    def idle_ranks(self, count, command=("sleep", "600"), **options):
        """A job whose launcher is this process. Each has executed by the time this returns."""
        self._ports += 1
        variables = {"WORLD_SIZE": str(count), "MASTER_PORT": str(self._ports)}
        ranks = [
            subprocess.Popen(command, env=variables | {"RANK": str(rank)}, **options)
            for rank in range(count)
        ]
        self._idle += ranks
        # Popen returns in the middle of the exec, which a kill could still cut short.
        for rank in ranks:
            wait_until(lambda pid=rank.pid: state_of(pid) not in "RD", "a rank to sleep")
        return ranks

    def failed_job(self):
        """The pid of a rank that has just been killed."""
        ranks = self.idle_ranks(2)
        for rank in ranks:
            rank.kill()
            rank.wait()
        return ranks[0].pid

    def configure(self, **settings):
        file = self.folder / "config.toml"
        file.write_text("".join(f"{key} = {json.dumps(each)}\n" for key, each in settings.items()))
        self.environment["RANKWATCH_CONFIG"] = str(file)

    def await_ranks(self, count):
        """The procfs tier finds ranks by polling, and announces that nowhere."""

        def sampled():
            return sum(row["role"] == "rank" and bool(row["rss"]) for row in self.ask("ps"))

        wait_until(lambda: sampled() >= count, f"{count} ranks to be sampled")

    def stored_evidence(self, job_id):
        with contextlib.closing(Store(str(self.state), create=False)) as store:
            return store.evidence(job_id)

    def note_reported(self, event):
        for pid in filter(None, [event["pid"], event.get("worker")]):
            # A pid from another namespace would name a stranger here.
            if event["namespace"] == os.stat("/proc/self/ns/pid").st_ino:
                with contextlib.suppress(ProcessLookupError):
                    self._pidfds.setdefault(pid, os.pidfd_open(pid))
            if event["event"] == "ready":
                await_interpreter(pid, event["namespace"])

    def kill(self, pid, number=signal.SIGKILL):
        """Returns once the process has exited."""
        os.kill(pid, number)
        self.await_exit(pid)

    def await_exit(self, pid):
        select.select([self._pidfds[pid]], [], [])

    def describe(self):
        """Returns the daemon's view of the jobs, and the end of what each open command printed."""
        parts = []
        for started in [each for each in self._started if not each.errors.closed][-6:]:
            unread = b""
            if (
                not (stdout := started.process.stdout).closed
                and select.select([stdout], [], [], 0)[0]
            ):
                unread = os.read(stdout.fileno(), 1 << 16)
            printed = (unread.decode(errors="replace") + started.stderr)[-1500:]
            parts.append(f"{started.process.args} has status {started.process.poll()}\n{printed}")
        for question in ("ps", "jobs", "events") if self.socket.exists() else ():
            parts.append(self.run("timeout", 20, "rankwatch", question, check=False).stdout)
        return "\n".join(parts)

    def clean_up(self):
        for rank in self._idle:
            rank.kill()
            rank.communicate()
        for started in self._started:
            if started.process.poll() is None:
                os.killpg(started.pid, signal.SIGKILL)
            started.wait()
            started.process.stdout.close()
        for pidfd in self._pidfds.values():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            os.close(pidfd)
