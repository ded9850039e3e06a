"""The jobs that are recorded. Each function returns the pid of the rank to ask about."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import rankwatch
from compat.recorder.nodes import program, wait_for

GPUS = Path("/srv/gpus")
FAKE_DRIVER = {"LD_LIBRARY_PATH": "/srv/python/lib:/srv/bin", "FAKE_NVML": str(GPUS)}
SLURM_REASONS = {
    "slurm-time-limit": " DUE TO TIME LIMIT",
    "slurm-preempted": " DUE TO PREEMPTION",
    "slurm-node-failure": " DUE TO NODE FAILURE",
    "slurm-requeued": " DUE TO JOB REQUEUE",
    "slurm-task-failure": " DUE TO TASK FAILURE",
    "slurm-cancelled": "",
}
# For a shell named slurmstepd: it starts a step, and cancels it in Slurm's words.
_STEP = """
export SLURM_JOB_ID=$1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2
for task in 0 1; do
    SLURM_PROCID=$task SLURM_LOCALID=$task python $0 & tasks="$tasks $!"
done
read _
echo "slurmstepd: error: *** STEP $1.0 ON gpu01 CANCELLED AT $(date +%FT%T)$2 ***" >&2
kill $tasks; wait; sleep 1
"""
_KILLED_BY_ITS_CHILD = (
    "import os, subprocess, sys, time, progress; progress.report('ready');"
    "os.environ['RANK'] == '1' and subprocess.run([sys.executable, '-c',"
    "'import os; os.kill(os.getppid(), 9)']); time.sleep(60)"
)


def toy_job(*arguments):
    return [*program("launch", 2), *program("rank", *arguments)]


def completed(node):
    return _to_its_end(*node.launch(*toy_job("--steps", 50)))


def acting(node, action):
    launcher, pids = node.launch(*toy_job(action))
    os.kill(pids[1], signal.SIGUSR1)
    return _to_its_end(launcher, pids)


def killed(node):
    launcher, pids = node.launch(*toy_job())
    subprocess.run(["sh", "-c", f"kill -9 {pids[1]}"], check=True)
    return _to_its_end(launcher, pids)


def killed_by_its_child(node):
    command = [*program("launch", 2), "python", "-c", _KILLED_BY_ITS_CHILD]
    return _to_its_end(*node.launch(*command, env={"PYTHONPATH": str(program("rank")[1].parent)}))


def cancelled_by_slurm(node, number, reason):
    script = program("rank")[1]
    step, pids = node.launch("slurmstepd", "-c", _STEP, script, number, reason)
    return _to_its_end(step, pids)


def with_gpu_fault(node):
    launcher, pids = node.launch(*toy_job("raise_cuda_error"))

    def gpus():
        return [gpu for finding in _findings(node, pids[1]) for gpu in finding.gpus]

    state = "".join(f"process {rank} {pid} 17000\n" for rank, pid in pids.items())
    GPUS.write_text(state)
    wait_for(gpus)
    GPUS.write_text(f"{state}xid 1 79\n")
    wait_for(lambda: any(gpu.errors for gpu in gpus()))
    os.kill(pids[1], signal.SIGUSR1)
    launcher.communicate()
    GPUS.write_text("")
    return pids[1]


def running(node):
    return node.launch(*toy_job())[1][1]


def stalled(node):
    """Rank 1 makes two calls into NCCL fewer than rank 0. The job is left like that."""
    command = [*program("launch", 2), *program("nccl_calls")]
    pids = node.launch(*command, env={"NCCL_FOLDER": "/srv/nccl"})[1]
    for rank in pids:
        order = f"await_probes(); call('AllReduce', None, {7 - 2 * rank})\n"
        (node.folder / f"orders-{rank}").write_text(order)
    wait_for(lambda: node.client.why(pids[1]).job.stall)
    return pids[1]


def on_two_nodes(nodes, action, port):
    """Rank 1, on the second node, fails under `rankwatch run`. Returns both ranks' pids."""
    launchers, pids = [], {}
    for number, node in enumerate(nodes):
        launcher = program("launch_node", number, 2, 1, f"{nodes[0].name}:{port}")
        command = ["rankwatch", "run", "--", *launcher, *program("rank", action)]
        launchers.append(node.start(*command, stderr=subprocess.PIPE))
        launchers[-1].stdout.readline()
    for node, launcher in zip(nodes, launchers, strict=True):
        pids |= node.ready(launcher, 1)
    os.kill(pids[1], signal.SIGUSR1)
    for launcher in launchers:
        launcher.communicate()
    return pids


def _findings(node, pid):
    with suppress(rankwatch.NotFound):
        return node.client.why(pid).findings
    return []


def _to_its_end(launcher, pids):
    launcher.communicate()
    return pids[1]
