"""GPUs, as they are sampled and as a report shows them. See docs/report.md."""

from rankwatch.model.record import Record


class GpuProcess(Record):
    pid: int
    used: int | None
    name: str | None = None
    user: str | None = None
    rank: int | None = None  # if it is of the same job
    instance: int | None = None  # of a GPU that is split by MIG


class GpuError(Record):
    """An Xid, or what NVML shows without one."""

    time: str
    xid: int | None
    meaning: str
    blame: str  # "hardware", "program", "driver", "unclear" or "none"
    action: str | None
    sxid: int | None = None  # it is an error of one of the node's NVSwitches


class Gpu(Record):
    index: int | None  # as nvidia-smi counts; None if only the kernel log knows of the GPU
    uuid: str | None = None
    pci: str | None = None
    name: str | None = None
    age: float | None = None  # seconds from the sample to the first symptom, or to the report
    total: int | None = None
    used: int | None = None
    own: int | None = None  # by this process
    others: list[GpuProcess] = []
    utilization: int | None = None  # per cent
    temperature: int | None = None
    power: float | None = None  # watts
    power_limit: float | None = None
    throttling: list[str] = []
    ecc_corrected: int | None = None  # since the driver was loaded
    ecc_uncorrected: int | None = None
    remapped_rows: int | None = None
    remapping_pending: bool | None = None
    remapping_failed: bool | None = None
    nvlink_errors: int | None = None
    pcie_replays: int | None = None
    lost: bool = False
    errors: list[GpuError] = []
    instance: int | None = None  # this process's under MIG; `used` and `others` are then of that
    recovery: str | None = None  # "reset" or "reboot", if the driver asks for one
    clock: int | None = None  # of its cores, in MHz
