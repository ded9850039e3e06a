"""What a report on a log takes from the log, the kernel log and the counters."""

import time
from datetime import datetime, timezone

import pytest

from rankwatch.model.logs import OomCounter, Traces
from rankwatch.sources.logs.local_evidence import own_oom_counter, read_kernel_records
from rankwatch.sources.memory.cgroups import MemoryHierarchy
from support.logs import explain, sample

DEATH = datetime(2024, 3, 5, 3, 4, 4, tzinfo=timezone.utc).timestamp()
BOOTED = DEATH - 5 * 86400
KILLED = sample("torchrun-2.4-summary")
OOM_KILL = "Out of memory: Killed process {} (python) total-vm:9kB, anon-rss:2048kB, file-rss:0kB"


def node(*messages, host="node-a", at=DEATH, priority=3):
    records = [b"6,0,0,-;Linux version 6.1\n"]
    records += [f"{priority},1,{int((at - BOOTED) * 1e6)},-;{each}\n".encode() for each in messages]
    return Traces(host, BOOTED, *read_kernel_records(iter(records), BOOTED))


def root(folder, text, *traces):
    return explain(folder, text, *traces).root_cause


@pytest.mark.parametrize("hours", [0, -8, 5.5])
def test_kernel_log_proves_an_oom_kill_in_any_time_zone(tmp_path, hours):
    found = root(tmp_path, KILLED, node(OOM_KILL.format(4242), at=DEATH - 3600 * hours))
    assert (found.cause, found.confidence, found.memory.anon) == ("oom_host", "inferred", 2 << 20)
    assert datetime.fromisoformat(found.time).timestamp() == DEATH - 3600 * hours


@pytest.mark.parametrize(
    "traces",
    [
        node(OOM_KILL.format(7000)),
        node(OOM_KILL.format(4242), host="node-b"),
        node(OOM_KILL.format(4242), at=DEATH - 2 * 86400),
        node(OOM_KILL.format(4242), at=DEATH - 1000),
        node(OOM_KILL.format(4242), priority=12),
    ],
    ids=["another pid", "another host", "another day", "another minute", "written by a process"],
)
def test_kill_that_does_not_fit_decides_nothing(tmp_path, traces):
    assert root(tmp_path, KILLED, traces).cause == "unknown"


def test_kernel_log_says_which_of_deepspeeds_pids_it_was(tmp_path):
    text = sample("deepspeed").replace("node-b", "node-a")
    found = root(tmp_path, text, node(OOM_KILL.format(4242)))
    assert (found.cause, found.pid, found.local_rank) == ("oom_host", 4242, 1)


def test_kernel_log_gives_a_faults_address_and_library(tmp_path):
    line = "python[4242]: segfault at dead0 ip 7f00 sp 7ffd error 4 in libfast.so[7f00+1000]"
    found = root(tmp_path, sample("torchrun-faulthandler"), node(line))
    assert (found.fault.address, found.fault.module) == (0xDEAD0, "libfast.so")
    assert [(each.function, each.line) for each in found.stack] == [
        ("fused_step", 7),
        ("<module>", 90),
    ]


def test_oom_kill_is_ruled_out_only_on_the_logs_own_host(tmp_path):
    assert "OOM kill" in root(tmp_path, KILLED, node()).ruled_out[0]
    for text, traces in ((KILLED, node(host="node-b")), (sample("torchrun-restart"), node())):
        assert "OOM kill" not in " ".join(root(tmp_path, text, traces).ruled_out)


def test_advice_agrees_with_what_this_host_rules_out(tmp_path):
    without_host = KILLED.splitlines()[0]
    found = root(tmp_path, without_host, Traces("node-a", BOOTED, node_oom_kills=0))
    assert "If the job ran on this host, this was not an OOM kill" in found.basis[-1]
    assert found.advice[0].startswith("If the job ran on this host, check the logs of earlyoom")


def test_counter_is_a_hint_and_no_proof(tmp_path):
    counted = Traces("node-a", BOOTED, counter=OomCounter("/", 3, 8 << 30))
    found = root(tmp_path, KILLED, counted)
    assert (found.cause, found.confidence) == ("unknown", "unknown")
    assert "(limit 8.0 GiB) has had 3 OOM kills" in found.basis[0]
    assert not root(tmp_path, KILLED, counted.replace(host="node-b")).basis
    assert not root(tmp_path, KILLED, counted.replace(booted=time.time())).basis


def test_counter_is_read_from_either_version_of_cgroups(tmp_path):
    (tmp_path / "pod/shell").mkdir(parents=True)
    for name, content in {
        "pod/memory.max": "4096\n",
        "pod/memory.events": "oom 9\noom_kill 2\noom_group_kill 0\n",
        "pod/memory.limit_in_bytes": "8192\n",
        "pod/shell/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 5\n",
    }.items():
        (tmp_path / name).write_text(content)
    unified, legacy = (MemoryHierarchy(str(tmp_path), "/", each) for each in (True, False))
    assert own_oom_counter(unified, b"0::/pod/shell\n") == OomCounter("/pod", 2, 4096)
    assert own_oom_counter(legacy, b"4:memory:/pod/shell\n") == OomCounter("/pod/shell", 5, 8192)
    assert own_oom_counter(unified, b"0::/elsewhere\n") is None


def test_interleaved_tracebacks_go_to_their_ranks(tmp_path):
    report = explain(tmp_path, sample("torchrun-stops-the-raiser"))
    raiser, peer = report.findings
    assert raiser.exception.message == "empty batch from https://example.org/d?token=***"
    assert [each.function for each in raiser.stack] == ["collate", "<module>"]
    assert (peer.pid, peer.cause, peer.caused_by) == (4241, "peer_lost", raiser.id)


def test_exception_with_an_unusual_name(tmp_path):
    text = sample("torchrun-2.2-raise").replace(
        "torch.cuda.OutOfMemoryError: CUDA out of", "a.Empty:"
    )
    assert root(tmp_path, text).exception.type == "a.Empty"


def test_download_that_was_reset_is_no_lost_peer(tmp_path):
    text = sample("torchrun-2.2-raise").replace("CUDA out of memory", "Connection reset by peer")
    assert root(tmp_path, text).cause == "python_exception"


@pytest.mark.parametrize(
    ("line", "signal"),
    [
        ("launcher: rank 1 failed (exitcode: -9)", "SIGKILL"),
        ("Rank 1 exited with status -11", "SIGSEGV"),
        ("rank 1 died, exit code -6", "SIGABRT"),
    ],
)
def test_signal_that_a_users_own_launcher_reports(tmp_path, line, signal):
    bystander = 'Traceback (most recent call last):\n  File "train.py", line 20, in train\n'
    text = f"{bystander}ConnectionResetError: [Errno 104] Connection reset by peer\n{line}\n"
    root = explain(tmp_path, text).root_cause
    assert (root.rank, root.exit.signal) == (1, signal)


def test_sigkill_that_the_launcher_sent_is_not_the_cause(tmp_path):
    escalation = "Unable to shutdown process 4242 via 15, forcefully exiting via 9\n"
    assert root(tmp_path, escalation + sample("torchrun-blames-bystander")).pid == 4241


def test_lightnings_own_sigkill_is_not_the_cause(tmp_path):
    text = sample("lightning").replace("code -11", "code 4")
    assert (root(tmp_path, text).cause, root(tmp_path, text).exit.code) == ("exit_status", 4)


def test_last_output_cannot_reach_the_terminal_as_commands(tmp_path):
    text = "export HF_TOKEN=opensesame\nbad \x1b]0;title\x07\x1b[2Jconfig\x08\u202e\n"
    found = root(tmp_path, text + sample("spawn-exit"))
    assert found.output == ["export HF_TOKEN=***", r"bad config\x08\u202e"]


def test_chinese_message_survives_gbk(tmp_path):
    text = sample("python").replace("The server socket", "找不到数据集").replace("█", "#")
    assert root(tmp_path, text.encode("gbk")).exception.message.startswith("找不到数据集")


def test_failure_that_a_restart_got_past_says_so(tmp_path):
    text = sample("torchrun-1.13") + "step 1 loss 9.1\nstep 2 loss 8.7\n"
    assert root(tmp_path, text).summary.startswith("The log shows more progress after this")


@pytest.mark.parametrize("sequel", ["retrying in 5 s", "Training completed.", "epoch 2 of 3"])
def test_traceback_is_no_failure_if_the_job_went_on(tmp_path, sequel):
    assert explain(tmp_path, f"{sample('python')}{sequel}\n") is None


def test_error_at_exit_does_not_hide_the_one_that_was_fatal(tmp_path):
    at_exit = "".join(sample("healthy").partition("Exception ignored")[1:])
    assert root(tmp_path, sample("python") + at_exit).exception.type == "RuntimeError"


def test_pid_behind_a_wrapper_script_is_looked_up(tmp_path):
    text = sample("shell").replace("4242", "4250") + KILLED.replace(": -9", ": 137")
    assert root(tmp_path, text, node(OOM_KILL.format(4250))).cause == "oom_host"


def test_slurm_is_blamed_only_if_it_came_first(tmp_path):
    cancel, raised = sample("slurm-preempted"), sample("torchrun-2.2-raise")
    assert root(tmp_path, cancel + raised).cause == "scheduler"
    assert root(tmp_path, raised + cancel).cause == "cuda_oom"
    clean_up = cancel.replace(" DUE TO PREEMPTION", "")
    assert root(tmp_path, sample("torchrun-peer-on-another-node") + clean_up).cause == "peer_lost"
