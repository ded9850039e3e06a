"""Composes jobs whose truth is known, from the programs in tests/jobs/composed."""

import dataclasses
import json
import random
import shutil

from support.machine import Host

# Dealt in turn, so that any 15 numbers in a row have them all.
ENDINGS = [
    *("healthy", "raise", "caught", "worker", "segfault"),
    *("healthy", "nan", "server", "killed", "status"),
    *("healthy", "cuda_oom", "thread", "abort", "killed_by_child"),
]
CAUSES = {
    "healthy": None,
    "raise": "python_exception",
    "caught": "python_exception",
    "thread": "python_exception",
    "cuda_oom": "cuda_oom",
    "nan": "diverged",
    "status": "exit_status",
    "segfault": "segfault",
    "abort": "abort",
    "killed": "killed_by_process",
    "killed_by_child": "killed_by_process",
}
LAUNCHERS = {
    "none": "python train.py",
    "toy": f"python {Host.jobs}/launch.py 2 python train.py",
    "torchrun": "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py",
}
SCRIPTS = {
    "plain": "{}",
    "set_e": "set -euo pipefail\n{}\necho done",
    "trap": "mkdir -p scratch\ntrap 'rm -rf scratch; echo cleaned up' EXIT\n{}",
    "or_exit": "{} || exit 1\necho done",
    "before_after": "date\nmkdir -p out\n{}\ncp plan.json out\nsleep 0.2\necho done",
    "tee": "{} 2>&1 | tee -a $$.log",
    "tee_pipefail": "set -o pipefail\n{} 2>&1 | tee -a $$.log",
}
PREFIXES = {
    "env": "env SEED=1",
    "timeout": "timeout 100",
    "run_check": "python cli.py check",
    "run_exit": "python cli.py exit",
}
WRAPPERS = [*SCRIPTS, *PREFIXES, "make"]
SERVERS = ["term", "kill", "left"]
HELPERS = [*SERVERS, "early_raise", "early_segfault"]
EARLIER = ["traceback", "sandbox_segfault", "sandbox_raise", "thread", "probe", "sigusr1"]
LOGGING = ["print", "logger", "bar", "buffered", "log_file", "redirected", "atexit"]
ERRORS = ["KeyError", "ValueError", "RuntimeError", "OSError", "AssertionError"]


@dataclasses.dataclass
class Composition:
    number: int
    ending: str
    death: str  # of the culprit, which can be a worker or a server
    error: str
    status: int
    wording: int
    variant: bool  # which of an ending's two forms
    steps: int  # before the ending; the harmless events come in steps 1 and 2
    wrappers: list[str]  # innermost first
    helper: str
    helper_has_log: bool
    cleans_up_in_trap: bool
    script_depth: int  # how many wrappers are inside the script with the helper and the probe
    earlier: list[str]
    logging: str
    all_print: bool
    launcher: str
    rank: int
    earlier_rank: int
    peer: str  # what a rank does once the other has gone
    output: str  # where that of `run` goes

    def __str__(self):
        parts = {
            "ending": self.ending + f":{self.death}" * (self.death != self.ending),
            "wrappers": ",".join(self.wrappers),
            "helper": self.helper,
            "earlier": ",".join(self.earlier),
            "logging": self.logging,
            "launcher": self.launcher + f",peer_{self.peer}" * (self.launcher != "none"),
            "output": self.output,
        }
        return " ".join(f"{name}={value}" for name, value in parts.items() if value)

    def truth(self, sees_senders):
        """The cause that can be known, and the exception's type or None."""
        cause = CAUSES[self.death]
        if cause == "killed_by_process" and not sees_senders:
            return "unknown", None
        return cause, {"python_exception": self.error, "cuda_oom": "OutOfMemoryError"}.get(cause)

    def write(self, folder):
        """Puts the job's files there, and returns its command."""
        for program in (Host.jobs / "composed").glob("*.py"):
            shutil.copy(program, folder)
        (folder / "plan.json").write_text(json.dumps(dataclasses.asdict(self)))
        layers = list(self.wrappers)
        if self.helper or "probe" in self.earlier:
            layers.insert(self.script_depth, "job")
        command = LAUNCHERS[self.launcher]
        for depth, layer in enumerate(layers):
            if layer in PREFIXES:
                command = f"{PREFIXES[layer]} {command}"
            elif layer == "make":
                (folder / f"{depth}.mk").write_text(f"train:\n\t{command}\n")
                command = f"make -f {depth}.mk"
            else:
                script = self._job_script() if layer == "job" else SCRIPTS[layer]
                (folder / f"run{depth}.sh").write_text(script.format(command) + "\n")
                command = f"bash run{depth}.sh"
        return command.split()

    def _job_script(self):
        before, after = [], []
        if "probe" in self.earlier:
            before += ["python -c 'import flash_attn' || echo 'using eager attention'"]
        if self.helper:
            # One that is left running would hold the pipe of `tee` open.
            log = " >server.log 2>&1" * (self.helper_has_log or self.helper == "left")
            before += [f"python server.py{log} &", "helper=$!"]
            before += ["until [ -e port ]; do sleep 0.05; done"]
        if self.helper in ("term", "kill"):
            kill = f"kill -{self.helper.upper()} $helper 2>/dev/null"
            if self.cleans_up_in_trap:
                before += [f"trap '{kill}' EXIT"]
            else:
                after += ["status=$?", kill, "wait", "exit $status"]
        return "\n".join([*before, "{}", *after])


def compose(seed, number):
    """The same job for the same seed and number."""
    chance = random.Random(f"{seed}/{number}")
    pick, ending = chance.choice, ENDINGS[number % len(ENDINGS)]
    deaths = {"worker": ["segfault", "raise", "killed"], "server": ["segfault", "raise", "killed"]}
    wrappers = chance.choices(WRAPPERS, k=pick([0, 1, 1, 2, 2]))
    return Composition(
        number=number,
        ending=ending,
        death=pick(deaths.get(ending, [ending])),
        error=pick(ERRORS),
        status=pick([1, 1, 1, 2, 3, 42, 255]),
        wording=chance.randrange(100),
        variant=pick([False, True]),
        steps=chance.randint(8, 11),
        wrappers=wrappers,
        helper=pick(SERVERS if ending == "server" else HELPERS + [""] * 6),
        helper_has_log=pick([False, True]),
        cleans_up_in_trap=pick([False, True]),
        script_depth=chance.randint(0, len(wrappers)),
        earlier=chance.sample(EARLIER, pick([0, 1, 1, 2])),
        logging=pick(LOGGING),
        all_print=pick([False, True]),
        launcher=chance.choices(list(LAUNCHERS), [55, 42, 3])[0],
        rank=pick([0, 1]),
        earlier_rank=pick([0, 1]),
        peer=pick(["waits", "raises"]),
        output=pick(["file", "pipe", "terminal"]),
    )
