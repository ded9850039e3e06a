"""A log's first error: through wrappers and chains, with or without a traceback or a verdict."""

import json

import pytest

from support.large_jobs import (
    IN_A_COLLECTIVE,
    LOST_PEER,
    SITE,
    timeout,
    torchruns_account,
    traceback,
)
from support.logs import answer, explain, sample

OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total "
    "capacity of 80.00 GiB of which 1.00 GiB is free."
)
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
STEPS = "step 7 loss 2.1\nstep 8 loss 2.0\n"
BAR = " 40%|####      | 40/100 [01:20<02:00,  2.00s/it]\n"
TIME_LIMIT = "error: *** JOB 77 ON node-a CANCELLED AT 2024-03-05T09:00:00 DUE TO TIME LIMIT ***\n"
NCCL_FAILED = (
    "NCCL error: remote process exited or there was a network error, NCCL version 2.21.5\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
    "prematurely.\nLast error:\n"
)
COMPLETION = "NET/IB : Got completion from peer 10.0.0.9<4000> with status=12 opcode=0 len=0"
DEEPSPEED = (
    "{}: [2024-03-05 {}:05,678] [ERROR] [launch.py:341:sigkill_handler] ['python', 'train.py'] "
    "exits with return code = {}\n"
)
NO_ID = (
    "RuntimeError: [{}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via "
    "c10d key-value store by key '0', but store->get('0') got error: Socket Timeout"
)
XID = "[9000.1] NVRM: Xid (PCI:0000:3b:00): {}, pid={}, name=python, details\n"


def logged(error, prefix="", file="/src/engine.py"):
    """A traceback that was caught further down than the script's top."""
    lines = ["Traceback (most recent call last):", f'  File "{file}", line 12, in run', "    go()"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, *error.split("\n")])


def engine(name, announcement, error):
    prefix = f"({name}) ERROR 03-05 03:04:05 [core.py:700] "
    return f"{prefix}{announcement}\n{logged(error, prefix)}"


SEE_ABOVE = "RuntimeError: Engine core initialization failed. See root cause above."
# The log; and its root cause's cause and rank, and words of the answer.
CASES = {
    "a plain Exception whose traceback is cut off": (
        "Exception: no such tokenizer\n",
        ("python_exception", None, "no such tokenizer"),
    ),
    "SGLang's watchdog, which kills the server": (
        "[2025-01-02 03:04:05 TP1] Watchdog timeout (self.watchdog_timeout=300)\n"
        "[2025-01-02 03:04:10] Received sigquit from a child process.\nKilled\n",
        ("exit_status", None, "--watchdog-timeout"),
    ),
    "the reason in PyTorch's warning": (
        "[W socket.cpp:1] [c10d] cannot bind (errno: 98 - Address already in use).\n"
        "[E socket.cpp:2] [c10d] The server socket has failed to listen\n",
        ("exit_status", None, "--master-port"),
    ),
    "a message that was torn from its type": (
        'RuntimeError  File "/src/a.py", line 3, in f\n: \nExpected to have finished reduction '
        "in the prior iteration before starting a new one. This error indicates that\n",
        ("exit_status", None, "find_unused_parameters"),
    ),
    "TGI's shard": (
        "ERROR shard-manager: Shard process was signaled to shutdown with signal 11 rank=2\n",
        ("segfault", 2, "crashed"),
    ),
    "tasks that exit as Slurm ends the job": (
        f"slurmstepd: {TIME_LIMIT}slurmstepd: error: no reply: Connection refused\n"
        "srun: error: node-a: tasks 2-3: Exited with exit code 1\n",
        ("scheduler", None, "--time"),
    ),
    "vLLM's worker": (
        engine("Worker_TP3 pid=41", "WorkerProc failed to start.", "ValueError: 7 heads")
        + engine("EngineCore_DP0 pid=40", "EngineCore failed to start.", SEE_ABOVE)
        + traceback(SEE_ABOVE, prefix="(APIServer pid=1) "),
        ("python_exception", 3, "7 heads"),
    ),
    "an engine that announces nothing": (
        logged("KeyError: 'qkv'", "ERROR 03-05 03:04:05 engine.py:3] ")
        + "INFO closing\n" * 9
        + traceback("RuntimeError: Engine process failed to start. See stack trace for the cause."),
        ("python_exception", None, "'qkv'"),
    ),
    "only the pointer": (
        traceback(SEE_ABOVE),
        ("python_exception", None, "the log does not have it"),
    ),
    "a pointer that is all that a rank said": (
        traceback("RuntimeError: The build failed. See the output above.", prefix="[rank2]: ")
        + torchruns_account(0, 2),
        ("python_exception", 2, "The build failed"),
    ),
    "another's error on the next line": (
        traceback("KeyError: 'a'") + "WARNING: CUDA out of memory is near\n",
        ("python_exception", None, "KeyError"),
    ),
    "SGLang, which then kills itself": (
        "[2024-03-05 03:04:05 TP1] Scheduler hit an exception: "
        + logged(OOM, file=f"{SITE}/sglang/srt/scheduler.py")
        + "[2024-03-05 03:04:06] Received sigquit from a child process.\n"
        + "[2024-03-05 03:04:06] Rank 1 scheduler is dead.\n[2024-03-05 03:04:06] Exit code: -9\n"
        + traceback("EOFError")
        + "Killed\n",
        ("cuda_oom", 1, "--mem-fraction-static"),
    ),
    "vLLM's handler of SIGTERM": (
        traceback("KeyboardInterrupt: terminated"),
        ("unknown", None, "vLLM received SIGTERM"),
    ),
    "Ray's task under Hydra": (
        f"Error executing job with overrides: {['a.b=1'] * 90}\n"
        + logged("ray.exceptions.RayTaskError(KeyError): ray::Runner.run() (pid=77, ip=10.0.0.2)")
        + "  File \"/src/reward.py\", line 3, in score\n    row['answer']\nKeyError: 'answer'\n\n"
        + "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
        ("python_exception", None, "(pid 77) raised KeyError: 'answer'"),
    ),
    "Ray's exit detail": (
        "(raylet) A worker died or was killed while executing a task. Worker PID: 88 Worker exit "
        "type: SYSTEM_ERROR Worker exit detail: It exits unexpectedly. "
        + logged("RuntimeError: The actor failed to import in its environment:\n")
        + logged(f"ImportError: {SITE}/fast.so: undefined symbol: _ZN3c104cuda"),
        ("python_exception", None, "(pid 88) raised ImportError: fast.so: undefined symbol"),
    ),
    "an error raised from a lack of GPU memory": (
        logged(OOM) + CAUSED + traceback("RuntimeError: the step failed"),
        ("cuda_oom", None, "2.00 GiB requested"),
    ),
    "a mistake in handling one": (
        logged(OOM) + DURING + traceback("NameError: name 'again' is not defined"),
        ("python_exception", None, "first exception: OutOfMemoryError"),
    ),
    "an error before a barrier in finally": (
        logged("ValueError: no labels") + DURING + traceback(LOST_PEER, IN_A_COLLECTIVE),
        ("python_exception", None, "no labels"),
    ),
    "NCCL's last error": (
        traceback(f"DistBackendError: {NCCL_FAILED}{COMPLETION}", prefix="[rank9]: "),
        ("network_error", 9, "10.0.0.9<4000> with status=12"),
    ),
    "the same in C++, on one line": (
        "terminate called after throwing an instance of 'std::runtime_error' what(): "
        + " ".join(f"{NCCL_FAILED}{COMPLETION}".split()),
        ("network_error", None, "10.0.0.9"),
    ),
    "a warning of NCCL that peers' errors follow": (
        f"node-a:7:9 [0] net_ib.cc:1 NCCL WARN {COMPLETION}\n"
        + traceback(LOST_PEER, IN_A_COLLECTIVE, "[rank1]: "),
        ("network_error", None, "10.0.0.9"),
    ),
    "the watchdog's CUDA error": (
        "[rank5]:[E305 03:04:05.100000000 ProcessGroupNCCL.cpp:1] [PG ID 2 PG GUID 2 Rank 1] "
        "Process group watchdog thread terminated with exception: CUDA error: uncorrectable ECC "
        "error encountered\n" + torchruns_account(0, 5, -6),
        ("gpu_fault", 5, "hardware"),
    ),
    "a warning of NCCL whose status looks like a figure": (
        "a:7:9 [0] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer 10.0.0.9<4> with error "
        "12, opcode 0\n",
        ("network_error", None, "10.0.0.9"),
    ),
    "a fatal line of glog": (
        "F0305 03:04:05.000001 4242 table.cc:19] Check failed: rows > 0\n",
        ("abort", None, "rows > 0"),
    ),
    "bars that every rank draws again": (
        BAR + logged("KeyError: 'a'") + BAR * 4,
        ("python_exception", None, "KeyError"),
    ),
    "an engine that only lost its worker": (
        "ERROR 03-05 03:04:05 [x.py:1] Worker proc VllmWorker-1 died unexpectedly, shutting down.\n"
        + engine("EngineCore pid=4", "EngineCore encountered a fatal error.", "TimeoutError: RPC"),
        ("unknown", 1, "Rank 1 died"),
    ),
    "a save that ran out of memory": (
        logged("MemoryError") + DURING + traceback("RuntimeError: unexpected pos 64 vs 0"),
        ("python_exception", None, "host memory"),
    ),
    "a save that was interrupted": (
        logged("KeyboardInterrupt") + DURING + traceback("RuntimeError: unexpected pos 64 vs 0"),
        ("python_exception", None, "first exception: KeyboardInterrupt"),
    ),
    "a logger that names the rank": (
        "rank: 3 | CRITICAL | " + logged("KeyError: 'a'"),
        ("python_exception", 3, "KeyError"),
    ),
    "an error file of torchrun": (
        json.dumps({"extraInfo": {"py_callstack": traceback("KeyError: 'a'")}}, indent=1),
        ("python_exception", None, "KeyError: 'a' This answer"),
    ),
    "a crash on another node afterwards": (
        traceback(OOM, prefix="[rank1]: ") + torchruns_account(1, 0, -11) + torchruns_account(0, 1),
        ("cuda_oom", 1, "2.00 GiB"),
    ),
    "another node's timeout ten minutes later": (
        traceback("KeyError: 'a'", prefix="node-b: [rank4]: ")
        + DEEPSPEED.format("node-b", "02:54", 1)
        + f"localhost: {timeout(0)}Namespace(epoch=0, log_step=10, save_epoch=1, batch=2)\n"
        + DEEPSPEED.format("localhost", "03:04", -6),
        ("python_exception", 4, "KeyError"),
    ),
    "an actor that Ray could not reach": (
        traceback("ray.exceptions.ActorUnavailableError: The actor 0a is unavailable")
        + "(raylet) A worker died or was killed while executing a task. Worker PID: 88\n",
        ("unknown", None, "(pid 88) died"),
    ),
    "a store that was lost before any training": (
        traceback("RendezvousConnectionError: The connection to the C10d store has failed."),
        ("rendezvous_failed", None, "could not connect to the rendezvous"),
    ),
    "a check far into a long line": (
        f"job/0 [rank2]: RuntimeError: {'on a node with a long name, ' * 5}found NaN in grad norm"
        f"{' for the first bucket' * 5}\n",
        ("diverged", 2, "found NaN"),
    ),
    "MPICH's label": (
        traceback("KeyError: 'a'", prefix="[3] "),
        ("python_exception", 3, "KeyError"),
    ),
    "a pid that was blacked out": (
        "mpirun noticed that process rank 2 with PID *** on node *** exited on signal 11\n",
        ("segfault", 2, "segmentation fault"),
    ),
    "a verdict in the columns of rich": (
        "ERROR    failed (exitcode: -11) local_rank: 1 (pid:    api.py:672\n         4242) of\n",
        ("segfault", None, "Local rank 1"),
    ),
    "argparse": (
        "usage: t.py [-h]\nt.py: error: unrecognized arguments: --local-rank=0\n"
        + torchruns_account(0, 0, 2),
        ("exit_status", 0, "LOCAL_RANK"),
    ),
    "the shell": (
        "run.sh: line 4: torchrun: command not found\n",
        ("exit_status", None, "torchrun: command not found"),
    ),
    "pyxis": (
        "3: slurmstepd: error: pyxis: container start failed with error code: 1\n"
        "3: slurmstepd: error: pyxis: printing enroot log file:\n"
        "3: slurmstepd: error: pyxis:     enroot-mount: failed to mount: /data: No such file\n"
        "3: slurmstepd: error: spank: required plugin spank_pyxis.so: task_init() failed\n",
        ("exit_status", 3, "failed to mount: /data"),
    ),
    "a logger's last line": (
        STEPS + "2024-03-05 03:04:05,1 - ERROR - shard 7 is missing\n",
        ("exit_status", None, "shard 7 is missing"),
    ),
    "Horovod's verdict": (
        logged("KeyError: 'x'", "[1,2]<stderr>:")
        + "RuntimeError: Horovod detected that one or more processes exited with non-zero status, "
        "thus causing the job to be terminated. The first process to do so was:\n"
        "Process name: 2\nExit code: 1\n",
        ("python_exception", 2, "KeyError"),
    ),
    "Open MPI's handler": (
        "[1,6]<stderr>:[node-a:4242] Signal: Segmentation fault (11)\n",
        ("segfault", 6, "pid 4242"),
    ),
    "Megatron's check under srun": (
        traceback("AssertionError: Rank 3: found NaN in local grad norm", prefix=" 3: ")
        + "srun: error: node-a: task 3: Exited with exit code 1\n",
        ("diverged", 3, "found NaN"),
    ),
    "a traceback that wandb prints twice": (
        traceback("ValueError: odd") + traceback("ValueError: odd", prefix="[rank0]: "),
        ("python_exception", 0, "odd"),
    ),
    "ranks that write at the same moment": (
        traceback("SyntaxErrorSyntaxError: : invalid syntaxinvalid syntax"),
        ("python_exception", None, "raised SyntaxError: invalid syntax "),
    ),
    "an exception without a message": (
        traceback("AssertionError") + "closing down\n",
        ("python_exception", None, "raised AssertionError This answer is based on the log"),
    ),
    "a script's echo afterwards": (
        traceback("KeyError: 'a'") + "Job finished at noon\nDone.\n",
        ("python_exception", None, "KeyError"),
    ),
    "steps that waited in a buffer": (
        BAR + traceback("KeyError: 'a'") + STEPS,
        ("python_exception", None, "KeyError"),
    ),
    "a handled error, and then the fatal one": (
        traceback("ImportError: no apex") + "loading\n" * 9 + traceback("KeyError: 'a'"),
        ("python_exception", None, "raised KeyError"),
    ),
    "a rank that raised, and a job that hung until its time limit": (
        traceback("KeyError: 'a'", prefix="[rank2]: ")
        + "W0305 09:00:00.000000 4200 api.py:1] Received 15 death signal, shutting down workers\n"
        + "W0305 09:00:00.000000 4300 api.py:1] Received 15 death signal, shutting down workers\n"
        + TIME_LIMIT,
        ("python_exception", 2, "only later: time limit"),
    ),
    "a handled error before a time limit": (
        logged("KeyError: 'a'") + TIME_LIMIT,
        ("scheduler", None, "also has KeyError"),
    ),
    "an earlier command of a script that ran out of time": (
        traceback("KeyError: 'a'") + STEPS + TIME_LIMIT,
        ("scheduler", None, "its time limit"),
    ),
    "a subprocess of SGLang": (
        "[2024-03-05 03:04:05] Subprocess scheduler_0 (pid=42) crashed with exit code -11.\n",
        ("segfault", None, "scheduler_0 (pid 42)"),
    ),
    "salloc's time limit": (
        "salloc: Job 5 has exceeded its time limit and its allocation has been revoked.\n"
        "slurmstepd: error: *** STEP 5.0 ON node-a CANCELLED AT 2024-03-05T03:04:05 ***\n",
        ("scheduler", None, "its time limit"),
    ),
    "a full /dev/shm before a bus error": (
        logged("RuntimeError: unable to write to file </torch_1_2_0>: No space left on device (28)")
        + sample("worker-bus-error"),
        ("shm_full", None, "--shm-size"),
    ),
    "a GPU that another process holds": (
        traceback(
            f"{OOM} Process 99 has 70.00 GiB memory in use. Including non-PyTorch memory, this "
            "process has 9.00 GiB memory in use."
        ),
        ("cuda_oom", None, "Process 99 held 70.0 GiB"),
    ),
    "an Xid beside a CUDA error": (
        traceback("RuntimeError: CUDA error: unknown error", prefix="[rank1]: ")
        + XID.format(45, 1)
        + XID.format(79, 1),
        ("gpu_fault", 1, "fell off the bus (Xid 79)"),
    ),
    "an Xid alone": (XID.format(48, 1), ("gpu_fault", None, "The cause is the hardware")),
    "an Xid beside an error that it cannot cause": (
        traceback("KeyError: 'a'") + XID.format(79, 1),
        ("python_exception", None, "Nothing links it"),
    ),
    "another program's Xid": (
        traceback("RuntimeError: CUDA error: unknown error") + XID.format(31, 555),
        ("python_exception", None, "Xid 31"),
    ),
    "a summary without the ranks' output": (
        torchruns_account(0, 2),
        ("exit_status", 2, "Another rank may have failed first"),
    ),
    "Horovod's other ranks, which print first": (
        traceback("HorovodInternalError: Horovod has been shut down.", prefix="[1,0]<stderr>:")
        + traceback("FileNotFoundError: shard-2", prefix="[1,2]<stderr>:"),
        ("python_exception", 2, "shard-2"),
    ),
    "unlabelled ranks that wait for rank 0": (
        "".join(traceback(NO_ID.format(seat), IN_A_COLLECTIVE) for seat in (3, 1, 2))
        + torchruns_account(0, 1),
        ("collective_timeout", 0, "Rank 0 did not reach"),
    ),
    "Hydra, without a traceback": (
        "Could not override 'run.gpus'.\nTo append to your config use +run.gpus=8\n"
        "Key 'gpus' is not in struct\n    full_key: run.gpus\n\n"
        "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
        ("exit_status", None, "+key=value"),
    ),
    "a launcher that is not found, in a script that says farewell": (
        "job.sh: line 9: torchrun: command not found\nJob finished at 03:04\nTook 0 s\nDone\n",
        ("exit_status", None, "not in the job's PATH"),
    ),
    "PBS's time limit": (
        STEPS + "=>> PBS: job killed: walltime 7230 exceeded limit 7200\nTerminated\n",
        ("scheduler", None, "-l walltime="),
    ),
    "LSF's memory limit": (
        STEPS + "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.\n",
        ("scheduler", None, "ran out of memory at its limit"),
    ),
    "NCCL's warning before its general error": (
        "a:7:9 [0] shm.cc:1 NCCL WARN Error while creating shared memory segment /dev/shm/nccl-x "
        "(size 64)\na:7:9 [0] NCCL INFO init.cc:2 -> 2\n"
        + traceback("RuntimeError: NCCL error: unhandled system error", prefix="[rank0]: "),
        ("shm_full", 0, "--shm-size"),
    ),
    "a kernel's assertion before cuBLAS fails": (
        "Indexing.cu:1: indexSelect: block: [0,0,0], thread: [1,0,0] Assertion `srcIndex < "
        "srcSelectDimSize` failed.\n"
        + traceback("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `gemm`"),
        ("python_exception", None, "srcIndex"),
    ),
    "a compiler that is missing": (
        "/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found\n"
        + traceback("Exception: Capture cuda graph failed: Ninja build failed."),
        ("python_exception", None, "set CUDA_HOME"),
    ),
    "every rank on GPU 0": (
        traceback(
            OOM.replace("GPU 1", "GPU 0") + " Process 50 has 30.00 GiB memory in use. Including "
            "non-PyTorch memory, this process has 49.00 GiB memory in use.",
            prefix="[rank3]: ",
        ),
        ("cuda_oom", 3, "set_device"),
    ),
}
HEALTHY = {
    "a count of errors": STEPS + "ERROR count: 0\n",
    "a missing tool in a script that finishes": "a.sh: line 2: htop: command not found\nDone\n",
    "a traceback in a model's prompt": traceback("KeyError: 'a'", prefix="(Runner pid=8) ")
    + "(Runner pid=8) [response] Add the key.\n(Runner pid=8) [score] 1.0\n",
    "a server that answers on": engine("APIServer pid=1", "Error in a request", "ValueError: long")
    + 'INFO: 10.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK\n',
    "a request that it refused": logged("ValueError: too long", "ERROR 03-05 03:04:05 [a.py:1] ")
    + 'INFO: 10.0.0.1:5 - "POST /v1/completions HTTP/1.1" 400 Bad Request\n',
    "a warning with a traceback": logged("ImportError: no x", "WARNING 03-05 03:04:05 [a.py:1] "),
    "what NCCL works around": "a:1:2 [0] NCCL WARN NET/IB : No device found.\n",
    "an error that steps follow": f"ERROR: could not upload\n{STEPS}",
    "a rank's handled error under mpirun": traceback("KeyError: 'a'", prefix="[1,0]<stderr>:")
    + STEPS,
    "error as a metric": "validation error: 0.031\ntop-1 error: 23.5%\n",
    "a fallback": "slurmstepd: error: couldn't chdir to `/w': going to /tmp instead\n",
    "a harmless Xid": XID.format(63, 1),
    "a stall that cleared": "W horovod] grad_0 [missing ranks: 1]\n" + STEPS,
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_first_error(tmp_path, text, expected):
    cause, rank, words = expected
    for form in (text, text.rstrip("\n"), text.replace("\n", "\r\n").encode("utf-16")):
        report = explain(tmp_path, form)
        assert (report.root_cause.cause, report.root_cause.rank) == (cause, rank)
        assert words in answer(report)


@pytest.mark.parametrize("text", HEALTHY.values(), ids=HEALTHY)
def test_alarming_words_are_no_failure(tmp_path, text):
    assert explain(tmp_path, text) is None


@pytest.mark.parametrize("width", [60, 64, 70])
def test_paste_that_a_terminal_broke_within_words(tmp_path, width):
    text = traceback("ValueError: bad batch", IN_A_COLLECTIVE, "[rank1]: ") + torchruns_account(
        0, 1
    )
    lines = text.splitlines()
    broken = "".join(
        f"{line[at : at + width]}\n" for line in lines for at in range(0, len(line), width)
    )
    assert answer(explain(tmp_path, broken)) == answer(explain(tmp_path, text))


def test_own_memory_that_pytorch_gives_as_zero_is_not_anothers(tmp_path):
    error = f"{OOM} Including non-PyTorch memory, this process has 0 bytes memory in use. Of the "
    error += "allocated memory 78.00 GiB is allocated by PyTorch"
    assert "held" not in explain(tmp_path, traceback(error)).root_cause.summary


@pytest.mark.slow
def test_log_cut_at_any_byte_blames_no_rank_that_only_lost_a_peer(tmp_path):
    text = traceback(LOST_PEER, IN_A_COLLECTIVE[:1], "[rank0]: ")
    text += traceback("ValueError: bad batch", prefix="[rank1]: ")
    for cut in range(len(text)):
        for piece in (text[:cut], text[cut:]):
            if (report := explain(tmp_path, piece)) and report.root_cause.rank == 0:
                assert report.root_cause.cause == "peer_lost", piece
