"""The launchers that rankwatch knows, and how it knows their ranks."""

import re

from rankwatch.model.events import Executed
from rankwatch.model.evidence import RankValues
from rankwatch.model.record import Record


class Launcher(Record):
    """One launcher, and the variables or commands by which its ranks are known."""

    name: str
    markers: list[str] = []  # together, set by this launcher only
    # Its ranks have no variables: this shows in their commands or in those of their ancestors.
    sign: str | None = None
    # It starts all local ranks, restarts them as attempts of one job, and ends with the job.
    supervises: bool = False
    first_rank_launches: bool = False
    # With one process it sets only this variable, and is known by its own name as the parent.
    lone_marker: str | None = None
    rank: str = "RANK"
    world_size: str = "WORLD_SIZE"
    local_rank: str = "LOCAL_RANK"
    restarts: str | None = None
    rendezvous: list[str] = ["MASTER_ADDR", "MASTER_PORT"]

    @property
    def variables(self) -> set[str]:
        names = {*self.markers, self.rank, self.world_size, self.local_rank, *self.rendezvous}
        return names | ({self.restarts} if self.restarts else set())


_RESTARTS = "TORCHELASTIC_RESTART_COUNT"
_PRECISION = "ACCELERATE_MIXED_PRECISION"
SLURM_JOB = "SLURM_JOB_ID"
SLURM_STEP = "SLURM_STEP_ID"
SLURM_ARRAY = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
SLURM_TERMINAL = "SLURM_PTY_PORT"
# Launchers nest and their variables are inherited, so the innermost comes first.
LAUNCHERS = [
    Launcher(
        "accelerate",
        [_RESTARTS, _PRECISION],
        supervises=True,
        lone_marker=_PRECISION,
        restarts=_RESTARTS,
    ),
    Launcher("torchrun", [_RESTARTS], supervises=True, restarts=_RESTARTS),
    Launcher("deepspeed", ["CROSS_RANK", "LOCAL_SIZE"], supervises=True),
    Launcher("generic", ["RANK"]),
    # Beyond the first node its ranks get their real numbers as they form a group.
    Launcher("lightning", ["NODE_RANK"], first_rank_launches=True, rank="LOCAL_RANK"),
    Launcher(
        "mpirun",
        ["OMPI_COMM_WORLD_RANK"],
        supervises=True,
        rank="OMPI_COMM_WORLD_RANK",
        world_size="OMPI_COMM_WORLD_SIZE",
        local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
        rendezvous=[],
    ),
    Launcher(
        "mpiexec",
        ["MPI_LOCALRANKID"],
        supervises=True,
        rank="PMI_RANK",
        world_size="PMI_SIZE",
        local_rank="MPI_LOCALRANKID",
        rendezvous=[],
    ),
    # A batch script has SLURM_PROCID too, but no step.
    Launcher(
        "srun",
        [SLURM_STEP],
        rank="SLURM_PROCID",
        world_size="SLURM_STEP_NUM_TASKS",
        local_rank="SLURM_LOCALID",
        rendezvous=[SLURM_JOB, SLURM_STEP],
    ),
    Launcher("vllm", sign=r"(?i)(^|/| )vllm\b"),
    Launcher("ray", sign=r"/raylet |/ray/_private/workers/|^ray::"),
    Launcher("spawn", sign=r"from multiprocessing\.(spawn|forkserver) import"),
]
_BY_NAME = {launcher.name: launcher for launcher in LAUNCHERS}
# Commands that call a launcher in their own process.
_EMBEDDED_IN = {"trl": "accelerate"}
_WITH_VARIABLES = [launcher for launcher in LAUNCHERS if launcher.markers]
# A variable that is set, and not to "false", shows which framework's settings to advise.
FRAMEWORK_VARIABLES = {
    "ACCELERATE_USE_DEEPSPEED": "deepspeed",
    "ACCELERATE_USE_FSDP": "fsdp",
    _PRECISION: "accelerate",
    "CROSS_RANK": "deepspeed",
}
FRAMEWORK_PACKAGES = frozenset({"deepspeed", "jaxlib", "tensorflow", "tokenizers", "torch"})
KEPT_VARIABLES = frozenset({*FRAMEWORK_VARIABLES, *SLURM_ARRAY, SLURM_TERMINAL}).union(
    *(launcher.variables for launcher in _WITH_VARIABLES)
)
RANK_MARKERS = frozenset(launcher.rank for launcher in _WITH_VARIABLES)
JOB_OF_ONE = RankValues(launcher=None, rank=0, world_size=1, local_rank=0)
_MAX_DIGITS = 9


def rank_values(event: Executed) -> list[RankValues]:
    """Return its values by each launcher whose variables it has, the innermost first."""
    variables, parent = event.variables, next(iter(event.ancestors), None)

    def number(name: str | None) -> int | None:
        text = variables.get(name or "", "").strip()
        return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None

    found = []
    for launcher in _WITH_VARIABLES:
        rank, world_size = number(launcher.rank), number(launcher.world_size)
        marked = all(marker in variables for marker in launcher.markers)
        if marked and rank is not None and world_size and rank < world_size:
            found.append(
                RankValues(
                    launcher=launcher.name,
                    rank=rank,
                    world_size=world_size,
                    local_rank=number(launcher.local_rank),
                    restarts=number(launcher.restarts) or 0,
                    rendezvous=":".join(variables.get(name, "") for name in launcher.rendezvous),
                )
            )
    named = _BY_NAME.get(_EMBEDDED_IN.get(parent.comm, parent.comm)) if parent else None
    if named and named.lone_marker in variables and _RESTARTS not in variables:
        found.insert(0, JOB_OF_ONE.replace(launcher=named.name))
    return [
        values for values in found if values.launcher != "srun" or _is_slurm_task(event, values)
    ]


def _is_slurm_task(event: Executed, values: RankValues) -> bool:
    """Whether it is a task, and not one of the things that a user runs in a step's shell."""
    if any(ancestor.is_slurm for ancestor in event.ancestors[:1]) and not event.process.is_shell:
        return True
    return values.world_size > 1 and SLURM_TERMINAL not in event.variables


def launcher_by_sign(commands: list[list[str]]) -> str | None:
    lines = [" ".join(command) for command in commands]
    signed = (launcher for launcher in LAUNCHERS if launcher.sign)
    return next(
        (
            launcher.name
            for launcher in signed
            if any(re.search(launcher.sign or "", line) for line in lines)
        ),
        None,
    )


def frameworks(variables: dict[str, str]) -> set[str]:
    return {
        framework
        for name, framework in FRAMEWORK_VARIABLES.items()
        if variables.get(name, "false").lower() != "false"
    }


def supervises(name: str | None) -> bool:
    return name in _BY_NAME and _BY_NAME[name].supervises


def first_rank_launches(name: str | None) -> bool:
    return name in _BY_NAME and _BY_NAME[name].first_rank_launches
