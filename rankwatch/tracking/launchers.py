"""The launchers that rankwatch knows, and the variables by which it knows their ranks."""

from rankwatch.model.evidence import RankValues
from rankwatch.model.record import Record


class Launcher(Record):
    name: str
    marker: str  # set by this launcher only
    # It starts all local ranks, restarts them as attempts of one job, and ends with the job.
    supervises: bool = False
    rank: str = "RANK"
    world_size: str = "WORLD_SIZE"
    local_rank: str = "LOCAL_RANK"
    restarts: str | None = None
    rendezvous: list[str] = ["MASTER_ADDR", "MASTER_PORT"]

    @property
    def variables(self) -> set[str]:
        names = {self.marker, self.rank, self.world_size, self.local_rank, *self.rendezvous}
        return names | ({self.restarts} if self.restarts else set())


# Launchers nest and their variables are inherited, so the innermost comes first.
LAUNCHERS = [
    Launcher(
        "torchrun",
        marker="TORCHELASTIC_RESTART_COUNT",
        supervises=True,
        restarts="TORCHELASTIC_RESTART_COUNT",
    ),
    Launcher("generic", marker="RANK"),
]
# A variable that is set, and not to "false", shows which framework's settings to advise.
FRAMEWORK_VARIABLES = {
    "ACCELERATE_USE_DEEPSPEED": "deepspeed",
    "ACCELERATE_USE_FSDP": "fsdp",
    "ACCELERATE_MIXED_PRECISION": "accelerate",
    "CROSS_RANK": "deepspeed",
}
FRAMEWORK_PACKAGES = frozenset({"deepspeed", "tokenizers", "torch"})
KEPT_VARIABLES = frozenset(FRAMEWORK_VARIABLES).union(*(each.variables for each in LAUNCHERS))
RANK_MARKERS = frozenset(launcher.rank for launcher in LAUNCHERS)
JOB_OF_ONE = RankValues(launcher=None, rank=0, world_size=1, local_rank=0)
_MAX_DIGITS = 9


def rank_values(variables: dict[str, str]) -> RankValues | None:
    def number(name: str | None) -> int | None:
        text = variables.get(name or "", "").strip()
        return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None

    for launcher in LAUNCHERS:
        rank, world_size = number(launcher.rank), number(launcher.world_size)
        if launcher.marker in variables and rank is not None and world_size and rank < world_size:
            return RankValues(
                launcher=launcher.name,
                rank=rank,
                world_size=world_size,
                local_rank=number(launcher.local_rank),
                restarts=number(launcher.restarts) or 0,
                rendezvous=":".join(variables.get(name, "") for name in launcher.rendezvous),
            )
    return None


def frameworks(variables: dict[str, str]) -> set[str]:
    return {
        framework
        for name, framework in FRAMEWORK_VARIABLES.items()
        if variables.get(name, "false").lower() != "false"
    }


def supervises(name: str | None) -> bool:
    return any(launcher.supervises for launcher in LAUNCHERS if launcher.name == name)
