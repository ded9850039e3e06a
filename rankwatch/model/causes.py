"""The table of causes, and that of the reasons which refine them.

Code asks these tables what a cause implies, and keeps no list of causes itself. Every answer
imports this module, so it imports next to nothing. docs/extending.md shows how to add a row.
"""

from rankwatch.model.messages import msg
from rankwatch.model.record import Record
from rankwatch.model.verdicts import Cause as Cause
from rankwatch.model.verdicts import Confidence as Confidence
from rankwatch.model.verdicts import JobState as JobState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal, TypeAlias

    Family: TypeAlias = Literal[
        "memory",  # a kill for lack of RAM
        "stop",  # something outside the process ended it
        "crash",  # in native code
        "storage",
        "limit",
        "exception",
        "hang",
        "hardware",
        "timeout",
        "network",  # ranks could not reach each other
        "consequence",  # of another process's end
        "undecided",  # only how it ended is known
        "none",  # no failure
    ]
else:
    Family = str

# Yes, no or not known, and the sentence that says why.
Judgement = tuple[bool | None, str]

CAUSE_UNKNOWN = None, msg("The root cause is not known.")
NODE_UNKNOWN = None, msg("It is not known whether the node is at fault.")
NOT_THE_NODE = False, msg("The node is not the cause.")
NODE_AT_FAULT = True, msg("The node was at fault, not the job.")
_OTHER_RANK = None, msg("The cause is in another rank, and was not seen here.")
_OTHER_NODE = None, msg("The node to avoid, if there is one, was not identified.")
_EITHER_END = None, msg("The fault may be in either node, or in the network between them.")
_FROM_OUTSIDE = None, msg("The job was stopped from outside, perhaps on purpose.")
_ON_PURPOSE = False, msg("Someone stopped the job on purpose.")
_MOVED_AWAY = True, msg("The pod only had to leave its node.")
_CRASH = None, msg("A crash in native code may or may not happen again.")
_IF_IT_RESUMES = None, msg("A retry helps only if the job resumes from a checkpoint.")
_WHAT_FILLED_IT = None, msg("It depends on what filled the memory.")
SENT_BY_THE_JOB = None, msg("It depends on why the job itself sent the signal.")


class CauseInfo(Record):
    """What follows from a cause. The defaults claim nothing."""

    family: Family
    # A reason overrides these two, and so can the evidence (diagnosis/retry.py).
    retry: Judgement = CAUSE_UNKNOWN
    avoid_node: Judgement = NODE_UNKNOWN

    # For diagnosis.
    repeats: bool = False  # if the command has died of it before, a retry will not help
    is_vague: bool = False  # two failures with it may have nothing in common
    is_sudden: bool = False  # the process got no say, so later evidence will not change it
    by_oom_killer: bool = False
    lacked_a_peer: bool = False  # a known error can say otherwise, by having no `effect_in`
    may_hide_another: bool = False  # it may be the effect of a failure that is yet to show
    may_follow_a_kill: bool = False  # it may be the effect of a kill whose event was lost
    output_says_why: bool = False  # only the process's last output tells more
    by_a_link: bool = False  # a link that went down can bring it about

    # For the answer.
    shows_memory: bool = True
    shows_fault: bool = True  # the instruction that faulted, where there is one
    shows_exception: bool = True  # in a row of its own, since the summary does not name it
    shows_links: bool = False
    stopper: str | None = None  # who ended the process, in the list of later events


class ReasonInfo(Record):
    """What follows from a reason. Where it has no judgement, that of its cause holds."""

    cause: Cause
    retry: Judgement | None = None
    avoid_node: Judgement | None = None


_OOM_KILL = CauseInfo("memory", _WHAT_FILLED_IT, repeats=True, is_sudden=True, by_oom_killer=True)

# fmt: off
CAUSES = {
    "oom_host": _OOM_KILL,
    "oom_cgroup": _OOM_KILL.replace(avoid_node=NOT_THE_NODE),
    "oom_numa": _OOM_KILL,
    "oom_daemon": _OOM_KILL.replace(by_oom_killer=False, stopper=msg("the watchdog")),

    "killed_by_process": CauseInfo("stop", _FROM_OUTSIDE, is_sudden=True),
    "scheduler": CauseInfo("stop", (None, msg("It depends on Slurm's reason.")), stopper="Slurm"),
    "container_stop": CauseInfo("stop", _FROM_OUTSIDE, stopper=msg("the container's end")),
    "service_stop": CauseInfo("stop", _FROM_OUTSIDE, stopper="systemd"),
    "terminal_hangup": CauseInfo(
        "stop", (True, msg("The job stopped only because its terminal was closed.")),
        NOT_THE_NODE,
    ),
    "interrupted": CauseInfo("stop", _ON_PURPOSE, NOT_THE_NODE),
    "parent_death": CauseInfo(
        "stop", (None, msg("It depends on why the parent process ended.")),
        NOT_THE_NODE,
    ),

    "segfault": CauseInfo("crash", _CRASH, NOT_THE_NODE, repeats=True, is_sudden=True),
    "illegal_instruction": CauseInfo(
        "crash", (False, msg("The job will crash again on the same kind of CPU.")),
        (None, msg("A node with a newer CPU may have the instruction.")),
        is_sudden=True, shows_memory=False,
    ),
    "arithmetic_fault": CauseInfo(
        "crash", _CRASH, NOT_THE_NODE, repeats=True, is_sudden=True, shows_memory=False,
    ),
    "abort": CauseInfo(
        "crash", _CRASH,
        repeats=True, may_hide_another=True, may_follow_a_kill=True, output_says_why=True,
    ),

    "bus_error": CauseInfo(
        "storage", (None, msg("It depends on what happened to the file.")),
        is_sudden=True, shows_memory=False,
    ),
    "shm_full": CauseInfo(
        "storage",
        (False, msg("The job will fail again until /dev/shm is larger or has been emptied.")),
        NOT_THE_NODE,
        shows_fault=False,
    ),
    "disk_full": CauseInfo(
        "storage", (False, msg("The job will fail again until disk space is freed.")),
        (None, msg("The full disk may be the node's own or a shared one.")),
        shows_memory=False,
    ),

    "cpu_limit": CauseInfo(
        "limit", (False, msg("The job would reach the same limit again.")), NOT_THE_NODE,
        is_sudden=True, shows_memory=False,
    ),
    "resource_limit": CauseInfo(
        "limit", (None, msg("The limit stays, but other processes may have used a part of it.")),
        repeats=True, shows_memory=False,
    ),

    "python_exception": CauseInfo(
        "exception", (None, msg("The exception may depend on the data or on chance.")),
        NOT_THE_NODE,
        repeats=True, is_vague=True, may_follow_a_kill=True,
        shows_memory=False, shows_exception=False,
    ),
    "cuda_oom": CauseInfo(
        "exception", (None, msg("It is not known whether other processes used the GPU.")),
        repeats=True, shows_memory=False, shows_exception=False,
    ),
    "diverged": CauseInfo(
        "exception", (None, msg("With the same seed and data, training will diverge again.")),
        (None, msg("Hardware rarely makes training diverge.")),
        repeats=True, output_says_why=True, shows_memory=False,
    ),

    "hang_blocked": CauseInfo(
        "hang", (True, msg("What the rank was waiting for may be available next time.")),
        shows_memory=False,
    ),
    "hang_straggler": CauseInfo(
        "hang", (None, msg("A rank was slow or in a loop, and may be so again.")),
        shows_memory=False,
    ),
    "hang_mismatch": CauseInfo(
        "hang", (False, msg("The program makes its ranks call different collectives.")),
        NOT_THE_NODE,
        shows_memory=False,
    ),
    "hang_transport": CauseInfo(
        "hang", (True, msg("The ranks called the same collective, but it did not complete.")),
        _EITHER_END,
        by_a_link=True, shows_memory=False, shows_links=True,
    ),
    "collective_timeout": CauseInfo(
        "timeout", _OTHER_RANK, _OTHER_NODE,
        lacked_a_peer=True, may_hide_another=True, may_follow_a_kill=True, shows_memory=False,
        by_a_link=True,
    ),

    "rendezvous_failed": CauseInfo(
        "network", (None, msg("A node may only have been late, or a setting may be wrong.")),
        _OTHER_NODE,
        lacked_a_peer=True, may_hide_another=True, may_follow_a_kill=True, shows_memory=False,
    ),
    "network_error": CauseInfo(
        "network", (None, msg("A network fault may be temporary, but a wrong setting is not.")),
        _EITHER_END,
        lacked_a_peer=True, may_hide_another=True, may_follow_a_kill=True, shows_memory=False,
        by_a_link=True,
    ),

    "gpu_fault": CauseInfo(
        "hardware", (None, msg("It depends on the GPU's error.")), shows_memory=False,
    ),
    "hardware_memory": CauseInfo(
        "hardware", NODE_AT_FAULT, (True, msg("The node's RAM had an uncorrectable error.")),
        is_sudden=True, shows_fault=False,
    ),
    "node_restart": CauseInfo(
        "hardware", (True, msg("The node went down while the job was running.")),
        (None, msg("Whether the restart was planned is not known.")),
    ),

    "launcher_teardown": CauseInfo("consequence"),
    "worker_lost": CauseInfo("consequence"),
    "peer_lost": CauseInfo(
        "consequence", _OTHER_RANK, _OTHER_NODE, lacked_a_peer=True, may_hide_another=True,
    ),

    "exit_status": CauseInfo(
        "undecided", (None, msg("Only the exit status is known.")),
        repeats=True, is_vague=True, may_hide_another=True, may_follow_a_kill=True,
        output_says_why=True,
    ),
    "unknown": CauseInfo(
        "undecided", is_vague=True, may_hide_another=True, output_says_why=True, shows_links=True,
    ),
    "completed": CauseInfo("none"),
    "running": CauseInfo("none"),
}

# Those that rules give. A known error's reason is in its row of diagnosis/known_errors/, and that
# of an error of the GPU in model/xids.py.
REASONS = {
    "slurm.time_limit": ReasonInfo("scheduler", _IF_IT_RESUMES, NOT_THE_NODE),
    "slurm.preempted": ReasonInfo(
        "scheduler", (True, msg("Slurm preempted the job.")),
        NOT_THE_NODE,
    ),
    "slurm.requeued": ReasonInfo("scheduler", (True, msg("Slurm restarts the job automatically."))),
    "slurm.node_failure": ReasonInfo(
        "scheduler", (True, msg("One of the job's nodes failed.")),
        _OTHER_NODE,
    ),
    "slurm.task_failure": ReasonInfo("scheduler"),
    "slurm.cancelled": ReasonInfo("scheduler", _ON_PURPOSE, NOT_THE_NODE),
    "slurm.memory": ReasonInfo("scheduler"),
    "slurm.unstated": ReasonInfo("scheduler"),

    "pod.evicted": ReasonInfo(
        "container_stop", (None, msg("It depends on who used up the resource.")),
    ),
    "pod.evicted_by_request": ReasonInfo("container_stop", _MOVED_AWAY, NOT_THE_NODE),
    "pod.preempted": ReasonInfo(
        "container_stop", (True, msg("The pod was preempted.")),
        NOT_THE_NODE,
    ),
    "pod.drained": ReasonInfo("container_stop", _MOVED_AWAY),
    "pod.tainted": ReasonInfo("container_stop", _MOVED_AWAY),
    "pod.node_shutdown": ReasonInfo("container_stop", _MOVED_AWAY),
    "pod.deadline": ReasonInfo("container_stop", _IF_IT_RESUMES, NOT_THE_NODE),
    "pod.probe_failed": ReasonInfo("container_stop", (None, msg("The probe may fail again."))),
    "pod.deleted": ReasonInfo("container_stop", avoid_node=NOT_THE_NODE),

    "kill.outside": ReasonInfo(
        "killed_by_process",
        (True, msg("The job was not at fault, but the signal may have been sent on purpose.")),
        NOT_THE_NODE,
    ),
    "kill.timeout": ReasonInfo("killed_by_process", _IF_IT_RESUMES, NOT_THE_NODE),
    "kill.self": ReasonInfo("killed_by_process", SENT_BY_THE_JOB),
    "kill.launcher": ReasonInfo("killed_by_process", SENT_BY_THE_JOB),
    "kill.own_job": ReasonInfo("killed_by_process", SENT_BY_THE_JOB),

    "peer.failed": ReasonInfo("peer_lost"),
    "peer.finished": ReasonInfo("peer_lost"),
    "peer.other_node": ReasonInfo("peer_lost"),

    "order.unknown": ReasonInfo("unknown"),

    "group.stuck_at_exit": ReasonInfo("collective_timeout"),

    "limit.node_files": ReasonInfo("resource_limit"),
    "limit.cgroup_tasks": ReasonInfo("resource_limit"),
    "limit.user_tasks": ReasonInfo("resource_limit"),
    "limit.node_tasks": ReasonInfo("resource_limit"),
    "limit.mappings": ReasonInfo("resource_limit"),
    "limit.address_space": ReasonInfo("resource_limit"),
}
# fmt: on


def cause_info(cause: Cause | None) -> CauseInfo:
    """Return a cause's row. One that only a newer release knows gets that of `unknown`."""
    return CAUSES.get(cause or "unknown") or CAUSES["unknown"]


def is_failure(cause: Cause) -> bool:
    return cause_info(cause).family != "none"
