"""What is recorded of the GPUs that a job uses."""

from rankwatch.model.gpus import Gpu
from rankwatch.model.record import Record
from rankwatch.model.xids import ECC_ERROR, GPU_LOST, Meaning, meaning_of


class GpuSample(Record):
    time: int
    gpus: list[Gpu]  # `others` holds every process


class GpuIncident(Record):
    time: int
    pci: str | None
    xid: int | None  # without one, NVML showed the GPU as lost, or a new uncorrectable error
    pid: int | None = None  # as the kernel log shows it
    lost: bool = False
    fatal: bool = False  # the line says so; only those of newer NVLinks do

    @property
    def meaning(self) -> Meaning:
        if self.xid is None:
            return GPU_LOST if self.lost else ECC_ERROR
        return meaning_of(self.xid, self.fatal)
