"""The ids of causes, which docs/causes.md describes."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal, TypeAlias

    Confidence: TypeAlias = Literal["observed", "inferred", "unknown"]
    JobState: TypeAlias = Literal["running", "completed", "failed", "unknown"]
    Cause: TypeAlias = Literal[
        "abort",
        "arithmetic_fault",
        "bus_error",
        "collective_timeout",
        "completed",
        "container_stop",
        "cpu_limit",
        "cuda_oom",
        "disk_full",
        "exit_status",
        "gpu_fault",
        "hang_blocked",
        "hang_mismatch",
        "hang_straggler",
        "hang_transport",
        "hardware_memory",
        "illegal_instruction",
        "interrupted",
        "killed_by_process",
        "launcher_teardown",
        "node_restart",
        "oom_cgroup",
        "oom_daemon",
        "oom_host",
        "oom_numa",
        "parent_death",
        "peer_lost",
        "python_exception",
        "resource_limit",
        "running",
        "scheduler",
        "segfault",
        "service_stop",
        "shm_full",
        "terminal_hangup",
        "unknown",
        "worker_lost",
    ]
else:
    # Plain text at run time, so that a client can read the causes of a newer daemon.
    Cause = Confidence = JobState = str
