"""Real NCCL, NVML and CUDA: scripts/test --gpu, as root on a node with an idle GPU."""

import os
import signal

import pytest

from support.reports import MIB, one_screen, rank, root_cause

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("ebpf")]


def start(host, action, ranks=1):
    host.configure(stall_seconds=5, sample_seconds=0.5)
    host.start_daemon()
    command = host.torchrun(action, program="on_gpu", ranks=ranks)
    job = host.start("python", "-m", "torch.distributed.run", *command[1:])
    pids = job.ready(ranks)
    host.await_report(pids[0], lambda report: rank(report, 0)["gpus"])
    return job, pids


def test_counts_and_state(host):
    job, pids = start(host, "reduce_101_times")
    before = rank(host.ask("why", pids[0]), 0)
    assert (before["gpus"][0]["uuid"], before["gpus"][0]["own"] > MIB) == (
        job.expect("ready")[0]["uuid"],
        True,
    )
    os.kill(pids[0], signal.SIGUSR1)
    job.expect("done")
    last = rank(host.ask("why", pids[0]), 0)["collective"]
    assert (last["op"], last["size"], last["group_size"], last["exact"]) == (
        "all_reduce",
        MIB,
        1,
        True,
    )
    assert last["count"] == before["collective"]["count"] + 101


@pytest.mark.parametrize(
    ("action", "cause", "says"),
    [
        ("run_out_of_memory", "cuda_oom", "1024.00 MiB requested|1.00 GiB requested"),
        ("use_illegal_address", "gpu_fault", "The cause is probably the program"),
    ],
)
def test_failure(host, action, cause, says):
    job, pids = start(host, action)
    os.kill(pids[0], signal.SIGUSR1)
    job.wait()
    root_cause(host.ask("why", pids[0]), cause, pids[0])
    text = one_screen(host)
    assert any(each in text for each in says.split("|"))


def test_rank_that_never_arrives(host):
    if len(host.run("nvidia-smi", "-L").stdout.splitlines()) < 2:
        pytest.skip("it needs two GPUs")
    _, pids = start(host, "wait_for_the_others", ranks=2)
    os.kill(pids[0], signal.SIGUSR1)
    stall = host.await_report(pids[0], lambda report: report["job"]["stall"])["job"]["stall"]
    assert (stall["cause"], stall["ranks"], stall["waiting"]) == ("hang_blocked", [1], [0])
