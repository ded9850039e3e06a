"""What launchers and frameworks write when a process of theirs dies."""

from rankwatch.sources.logs.formats.rows import (
    HOST,
    LOCAL,
    PID,
    RANK,
    SIGNAL,
    STATUS,
    TIME,
    WORDS,
    row,
    then,
    up_to,
)

_EXIT = rf"exitcode\s*: {STATUS} \(pid: {PID}\)"
_EXIT += "(?:" + then(r"(?:traceback|msg)\s*:", r'(?: "?Signal \d+ \(\w+\) [\w\s]{12,30})?', 500)
_EXIT += ")?"
_SEAT = rf"rank\s*: {RANK} \(local_rank: {LOCAL}\)" + up_to("exitcode") + _EXIT
_ENTRY = rf"time\s*: {TIME}(?:" + then(r"\bhost : ", HOST) + ")?"
_ENTRY += up_to(r"rank\s*: \d+ \(local") + _SEAT

_TORCHRUN = [
    row(
        "torchrun",
        "failed",
        rf"failed \(exitcode: {STATUS}\) local_rank: {LOCAL} \((?:pid: {PID}\))?",
        "exitcode",
    ),
    row("torchrun", "blamed", "Root Cause" + up_to(r"time\s*: \d{4}-\d\d-\d\d_") + _ENTRY),
    row("torchrun", "ended", _ENTRY),
    row("torchrun", "ended", _SEAT),
    row("torchrun", "ended", _EXIT, "exitcode"),
    row("torchrun", "ended", rf"Signal {SIGNAL} \(SIG\w+\) received by PID {PID}"),
    row(
        "torchrun",
        "ended",
        r'torchelastic\.worker\.status\.FAILED"'
        + then('"global_rank": ', RANK)
        + then('"worker_id": ', f'"{PID}"'),
    ),
    row("torchrun", "stopped", rf"Sending process {PID} closing signal {SIGNAL}"),
    row("torchrun", "stopped", rf"Closing process {PID} via signal {SIGNAL}"),
    row(
        "torchrun",
        "stopped",
        rf"Unable to shutdown process {PID} via \S{{1,20}} forcefully exiting via {SIGNAL}",
    ),
    row("torchrun", "signalled", rf"Received {SIGNAL} death signal", "signal"),
    row("torchrun", "signalled", rf"Process {PID} got signal: {SIGNAL}", "signal"),
    row("torchrun", "program", r"\.py FAILED\s", before=r"(?P<stem>[\w.-]{1,100})"),
]

_PDSH = rf"(?:^|\s){HOST}: \[\d{{4}}-[^\n]{{20,110}}"
_DEEPSPEED = [
    row("deepspeed", "member", rf"Killing subprocess {PID}", before=_PDSH),
    # The command before this is always the last rank's, so its --local_rank is not read.
    row(
        "deepspeed",
        "failed",
        r"sigkill_handler\] (?P<command>\['"
        + up_to(r"exits with|sigkill_", 8000)
        + rf")exits with return code = {STATUS}",
        "sigkill_handler",
        before=_PDSH,
    ),
    row("deepspeed", "failed", rf"exits with return code = {STATUS}"),
    row("deepspeed", "signalled", rf"Main process received {SIGNAL}", "sigkill_handler"),
    row(
        "deepspeed",
        "program",
        rf"process {PID} spawned with command: (?P<command>\[[^\]]{{0,2000}})",
    ),
    row("pdsh", "ended", rf"pdsh@\S{{1,255}} {HOST}: ssh exited with exit code {STATUS}"),
]

# Only a command that starts a job: a script's own call of git is an ordinary exception.
_CALLED = (
    r"CalledProcessError: Command '(?P<command>\['[^'\n]{0,300}"
    r"(?:python[\d.]*|torchrun|deepspeed|mpirun)'"
    + up_to("' died with|' returned non|CalledProcess", 8000)
    + ")"
)
_PYTHON = [
    row(
        "subprocess",
        "ended",
        rf"{_CALLED}' (?:died with <{SIGNAL}|returned non-zero exit status {STATUS})",
        survivable=True,
    ),
    row(
        "mp.spawn",
        "failed",
        rf"process {LOCAL} terminated with (?:signal {SIGNAL}|exit code {STATUS})",
        "terminated",
    ),
    row(
        "mp.spawn",
        "failed",
        rf"Process {LOCAL} terminated with the following error:",
        "terminated",
        status="1",
    ),
    row("mp.spawn", "stopped", rf"Terminating process {PID} via signal {SIGNAL}"),
    row(
        "Lightning",
        "failed",
        rf"Child process with PID {PID} terminated with code {STATUS}",
        "terminated",
        before=rf"\[rank: {LOCAL}\] ",
    ),
    # A launcher of the user's own. Python's `subprocess` gives a signal as a negative status.
    row(
        "launcher",
        "ended",
        rf"ank {RANK} (?:failed|exited|died)[^\n]{{0,20}}(?:code|status):? (?P<status>-\d\d?)\b",
    ),
    row(
        "DataLoader",
        "worker",
        rf"DataLoader worker \(pid {PID}\) (?:is killed by signal: {WORDS}"
        rf"|exited unexpectedly with exit code {STATUS})",
        survivable=True,
    ),
    row(
        "DataLoader",
        "worker",
        rf"DataLoader worker \(pid\(s\) {PID}[\d,\s]{{0,400}}\) exited unexpectedly",
        survivable=True,
    ),
    row(
        "DataLoader",
        "worker",
        "Unexpected (?P<signal>bus error|segmentation fault) encountered in worker",
        survivable=True,
    ),
]

_ENGINE = rf"\((?:(?:Worker_TP|VllmWorker rank=){RANK}(?:_EP\d+)?|(?P<name>[\w-]{{1,40}})) "
_ENGINE += rf"pid={PID}\) [^\n]{{0,100}}"
_SERVING = [
    # These come right before the traceback.
    row("vLLM", "raised", "WorkerProc (?:failed to start|hit an exception)", before=_ENGINE),
    row("vLLM", "raised", "EngineCore (?:failed to start|encountered a fatal)", before=_ENGINE),
    row(
        "SGLang",
        "raised",
        "hit an exception:",
        before=rf"(?:\d TP{RANK}(?: EP\d+)?|\d(?: [A-Z]P\d+)*)\] (?P<process>[A-Z]\w{{1,40}}) ",
        needs_before=True,
    ),
    row("vLLM", "signalled", "KeyboardInterrupt: terminated", signal="SIGTERM"),
    row("SGLang", "signalled", r"SIGTERM received\. signum", signal="SIGTERM"),
    row(
        "SGLang",
        "ended",
        rf"Subprocess (?P<name>\w{{1,40}}) \(pid={PID}\) crashed with exit code {STATUS}",
    ),
    row("SGLang", "teardown", "Received sigquit from a child proces"),
    row("TGI", "failed", f"signaled to shutdown with signal {SIGNAL} rank={RANK}", "signal"),
    # What follows SYSTEM_ERROR lists every possible cause, whatever happened.
    row(
        "Ray",
        "ended",
        "A worker died or was killed while executing a task(?:"
        + then("Worker PID: ", PID, 800)
        + ")?",
        "died",
    ),
    row(
        "Ray",
        "ended",
        "The actor died unexpectedly before finishing this task(?:"
        + then(r"\spid: ", PID, 600)
        + ")?",
        "died",
    ),
    row(
        "Ray",
        "memory",
        "killed due to the node running low on memory(?:"
        + then("pid=", PID, 600)
        + ")?(?:"
        + then("was running was ", r"(?P<usage>[\d.]+GB / [\d.]+GB)")
        + ")?",
        "illed",
    ),
    row("Ray", "memory", "To adjust the kill threshold, set the environment variable"),
    row(
        "Ray",
        "memory",
        r"Workers \(tasks / actors\) killed due to memory pressure",
        "illed",
        before=r"\b[1-9]\d{0,5} ",
        needs_before=True,
    ),
    row(
        "vLLM", "ended", rf"Worker (?P<name>\w{{1,40}}) pid {PID} died, exit code: {STATUS}", "died"
    ),
    # A pid in front of these is that of the process that noticed.
    row(
        "vLLM",
        "ended",
        rf"Worker proc (?P<name>VllmWorker-{RANK}|[\w-]{{1,40}}) died unexpectedly",
        "died",
    ),
    row("vLLM", "ended", r"Engine core proc (?P<name>[\w-]{1,40}) died unexpectedly", "died"),
    row(
        "SGLang",
        "ended",
        rf"Rank {RANK} scheduler is dead(?:" + then("Exit code: ", STATUS) + ")?",
        "scheduler",
    ),
]

_STARTS = [
    row("torchrun", "start", "Setting OMP_NUM_THREADS environment variable"),
    row("torchrun", "start", "Starting elastic_operator"),
    row("deepspeed", "start", "WORLD INFO DICT"),
    row("accelerate", "start", "The following values were not passed to"),
    row("Lightning", "start", "Initializing distributed: GLOBAL_RANK"),
    row("Ray", "start", "Started a local Ray instance"),
    row("vLLM", "start", "vLLM API server version"),
    row("SGLang", "start", r"server_args=ServerArgs\("),
]

# A script's own "world_size" is often only the default of an argument.
_WORLD = r"(?P<world>\d{1,7})\b"
_SIZES = [
    row("deepspeed", "size", f"dist_world_size={_WORLD}"),
    row("Megatron", "size", f"using world size: {_WORLD}"),
    row("Lightning", "size", f"Starting with {_WORLD} processes"),
    row("accelerate", "size", f"Num processes: {_WORLD}"),
    row("torchrun", "size", rf"global_world_sizes=\[{_WORLD}"),
    row("NCCL", "size", f"nranks {_WORLD}"),
]

LAUNCHERS = [*_TORCHRUN, *_DEEPSPEED, *_PYTHON, *_SERVING, *_STARTS, *_SIZES]
