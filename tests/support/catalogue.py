"""Each cause, made to happen to rank 1 of two. The tests and scripts/bench share it."""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from rankwatch.model.tiers import TIERS
from support.machine import CHECKOUT
from support.managers import CONTAINER, in_container, start_slurm


def check_in_tier(report, scenario, culprit, tier):
    """A lower tier may know less, and must know what the manual's table says that it does."""
    # With every exit status lost, it is not even known that the job failed.
    root = report["root_cause"] or next(
        each for each in report["findings"] if each["pid"] == culprit
    )
    print("RESULT", tier, scenario.name, "=>", root["cause"], "|", root.get("summary"))
    manual = (CHECKOUT / "docs/tiers.md").read_text()
    row = next(
        each for each in manual.splitlines() if f"`{scenario.cause}`" in each.partition(" | ")[0]
    )
    promise = row.strip("| ").split(" | ")[1 + TIERS.index(tier)]
    allowed = {scenario.cause, *re.findall(r"`(\w+)`", promise)}
    told = [(each["time"], each["summary"]) for each in report["findings"]]
    assert (report["tier"], root["cause"] in allowed) == (tier, True), told
    if root["cause"] == "unknown":
        assert (root["confidence"], bool(root["missing"])) == ("unknown", True)
    else:
        assert culprit in (root["pid"], root["ns_pid"]), root["summary"]


def ask_to_act(machine, job, pids):
    machine.run("kill", "-USR1", pids[1])
    return pids[1]


def send(name):
    def provoke(machine, job, pids):
        machine.run("kill", f"-{name}", pids[1])
        return pids[1]

    return provoke


def kill_worker(machine, job, pids):
    worker = job.expect("ready", 2)[1]["worker"]
    machine.run("kill", "-9", worker)
    return worker


def parent_of(machine, pid):
    return int(machine.run("ps", "-o", "ppid=", pid).stdout)


def to_launcher(*command):
    """Runs a command, in which {0} is the launcher's pid and {1} its parent's, and blames it."""

    def provoke(machine, job, pids):
        launcher = parent_of(machine, pids[1])
        machine.run(*(each.format(launcher, parent_of(machine, launcher)) for each in command))
        return launcher

    return provoke


def stop_container(guest, job, pids):
    init = json.loads(guest.run("runc", "state", CONTAINER).stdout)["pid"]
    guest.run("runc", "kill", CONTAINER, "TERM")
    return init


def reset_node(guest, job, pids):
    launcher = parent_of(guest, pids[1])
    guest.await_true(f"RANKWATCH_SOCKET=/none rankwatch why {pids[1]} >/dev/null")  # it is saved
    guest.reboot(crash=True)
    guest.await_true("systemctl -q is-active rankwatch")
    return launcher


def before(*wrapper):
    return lambda machine, *command: [*wrapper, *command]


def small_tmpfs(folder):
    script = f'mount -t tmpfs -o size=4m none {folder}; FULL={folder} exec "$@"'
    return before("unshare", "--mount", "sh", "-ec", script, "sh")


def in_scope(name, *properties):
    return lambda guest, *command: [*guest.scope(name, *properties), *command]


def about_to_lose(what):
    return lambda machine, *command: [*machine.job("surroundings"), what, *command]


def under_srun(guest, *command):
    start_slurm(guest)
    return ["srun", "-n", 1, "-c", 2, *command]


def while_running(daemon):
    script = f'{daemon} >/dev/null 2>&1 & "$@"; kill $!'
    return before("sh", "-c", script, "sh")


def with_setting(name, value):
    script = f'old=$(sysctl -n {name}); sysctl -q {name}={value}; "$@"; sysctl -q {name}=$old'
    return before("sh", "-c", script, "sh")


@dataclass
class Scenario:
    cause: str
    options: str  # of tests/jobs/rank.py
    says: str  # a part of the answer
    provoke: Callable = ask_to_act  # returns the pid that is to blame
    wrapper: Callable = field(default=before())
    racy: bool = False  # a peer's failure can overtake it
    kernel: str | None = None  # it needs the guest
    label: str = ""

    @property
    def name(self):
        return f"{self.cause}: {self.label or self.options.split()[0].replace('_', ' ')}"

    def play(self, machine, launch, watch=(), **options):
        """`launch` is toy_job or torchrun. Returns the ended job, its ranks and the culprit."""
        command = launch(*shlex.split(self.options))
        job = machine.start(*watch, *self.wrapper(machine, *command), **options)
        pids = job.ready()
        culprit = self.provoke(machine, job, pids)
        job.wait()
        return job, pids, culprit


AT_ONCE = "--exit-at-once"
WAITING = "--wait-to-be-stopped"
CATALOGUE = [
    Scenario("killed_by_process", AT_ONCE, "killed by kill", send("KILL"), racy=True, label="-9"),
    Scenario(
        "killed_by_process",
        "--faulthandler",
        "a process sent this SIGSEGV",
        send("SEGV"),
        label="-SEGV",
    ),
    Scenario("killed_by_process", "kill_itself", "killed itself with SIGKILL"),
    Scenario(
        "killed_by_process",
        "--worker needed",
        "A worker of rank 1",
        kill_worker,
        racy=True,
        label="a worker",
    ),
    Scenario(
        "killed_by_process",
        WAITING,
        "stopped ranks 0-1 with SIGTERM",
        to_launcher("kill", "-TERM", "{0}"),
        label="the launcher",
    ),
    Scenario(
        "segfault", f"segfault --faulthandler {AT_ONCE}", "reading address 0xdead0", racy=True
    ),
    Scenario("segfault", "segfault_in_thread", "in thread"),
    *(
        Scenario(
            cause,
            WAITING,
            says,
            to_launcher("kill", "-USR1", "{1}"),
            about_to_lose(what),
            label=what,
        )
        for cause, what, says in (
            ("terminal_hangup", "hangup", "nohup does not protect"),
            ("interrupted", "interrupt", "Ctrl-C"),
            ("parent_death", "thread", "the thread that started it"),
        )
    ),
    Scenario("illegal_instruction", "illegal_instruction", "newer CPU"),
    Scenario("arithmetic_fault", "divide_by_zero", "division by zero"),
    Scenario("abort", "abort", "SIGABRT in thread queue_watchdog"),
    Scenario(
        "python_exception",
        f"raise_error {AT_ONCE}",
        "in raise_error called from rank.py:",
        racy=True,
    ),
    Scenario("python_exception", f"raise_and_linger {AT_ONCE}", "7 columns, not 8", racy=True),
    Scenario("python_exception", f"log_and_give_up {WAITING}", "did no more work"),
    Scenario("exit_status", f"log_go_on_and_exit {WAITING}", "step 12 done"),
    Scenario("exit_status", f"exit_with_3 {AT_ONCE}", "giving up: the data is used up", racy=True),
    Scenario("diverged", f"diverge {WAITING}", "giving up: the loss is NaN"),
    Scenario("shm_full", "touch_full_folder", "holds 4 MiB", wrapper=small_tmpfs("/dev/shm")),
    Scenario("shm_full", "write_to_full_folder", "holds 4 MiB", wrapper=small_tmpfs("/dev/shm")),
    Scenario("bus_error", "touch_truncated_file", "mapped.bin was truncated to 0 B"),
    Scenario("bus_error", "touch_full_folder", "/mnt is full", wrapper=small_tmpfs("/mnt")),
    Scenario(
        "disk_full",
        "write_to_full_folder",
        "half-written /mnt/model.pt",
        wrapper=small_tmpfs("/mnt"),
    ),
    Scenario(
        "python_exception",
        "survive_full_folder_and_raise",
        "ValueError",
        wrapper=small_tmpfs("/mnt"),
    ),
    Scenario("resource_limit", "open_too_many_files", "open files: 100 of 100"),
    Scenario(
        "resource_limit", "exceed_address_space", "of 64.0 GiB and asked for more (ulimit -v)"
    ),
    Scenario("cpu_limit", "exceed_cpu_time", "SIGXCPU"),
    Scenario("cpu_limit", "exceed_hard_cpu_time", "CPU time limit of"),
    Scenario(
        "resource_limit",
        "start_too_many_threads",
        "60 of 60 in use (pids.max of few.scope)",
        wrapper=in_scope("few", "TasksMax=60"),
        kernel="6.1",
    ),
    Scenario(
        "resource_limit",
        "start_too_many_processes",
        "30 of 30 in use (ulimit -u)",
        wrapper=before("setpriv", "--reuid=bob", "--regid=bob", "--clear-groups"),
        kernel="6.12",
    ),
    Scenario(
        "resource_limit",
        "map_too_often",
        "of 3,000 in use (vm.max_map_count)",
        wrapper=with_setting("vm.max_map_count", 3000),
        kernel="6.1",
    ),
    Scenario("hardware_memory", "touch_poisoned_page", "uncorrectable error", kernel="6.12"),
]
# Those that other tests cover in more depth.
FURTHER = [
    Scenario("oom_host", f"allocate {AT_ONCE}", "", kernel="6.1"),
    Scenario(
        "oom_cgroup",
        f"allocate {AT_ONCE}",
        "",
        wrapper=in_scope("small", "MemoryMax=900M"),
        kernel="6.1",
    ),
    Scenario(
        "oom_numa",
        f"allocate {AT_ONCE}",
        "",
        wrapper=before("numactl", "--membind=1"),
        kernel="6.1",
    ),
    Scenario(
        "oom_daemon",
        f"allocate {AT_ONCE}",
        "",
        wrapper=while_running("earlyoom -m 30,1 -r 0"),
        kernel="6.1",
    ),
    Scenario(
        "service_stop",
        WAITING,
        "",
        to_launcher("systemctl", "stop", "stopped.scope"),
        in_scope("stopped"),
        kernel="6.1",
        label="systemctl stop",
    ),
    Scenario(
        "container_stop", WAITING, "", stop_container, in_container, kernel="6.1", label="runc kill"
    ),
    Scenario(
        "scheduler",
        WAITING,
        "",
        to_launcher("scancel", "--user=root"),
        under_srun,
        kernel="6.1",
        label="scancel",
    ),
    Scenario("node_restart", WAITING, "", reset_node, kernel="6.1", label="reset"),
]
