"""What NVIDIA's Xid errors mean. Actions follow NVIDIA's catalogue; blame is a judgement."""

from typing import NamedTuple


class Meaning(NamedTuple):
    text: str
    blame: str
    action: str | None = None  # None for one that ends no program
    one_process: bool = False  # it leaves the GPU's other users alone


_DEBUG = (
    "Run it again with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer, to find the kernel. "
    "Suspect the GPU only if other programs fail on this same one."
)
_RESTART = "Run it again. If it comes back on this GPU only, tell an administrator."
_RESET = "Run it again on another node, and have an administrator reset this GPU (nvidia-smi -r)."
_REPLACE = "Run it again on another node, and have an administrator reset and test this GPU."
_REBOOT = (
    "Run it again on another node. An administrator has to reboot this one, and should check the "
    "GPU's seating, power and cooling."
)
_NVLINK = "Run it again on another node, and have an administrator check this GPU's NVLinks."

GPU_LOST = Meaning("it fell off the bus", "hardware", _REBOOT)
ECC_ERROR = Meaning("an uncorrectable error in its memory", "hardware", _REPLACE)
_OF_VARYING_SEVERITY = range(144, 151)
MEANINGS = {
    8: Meaning("a channel stopped making progress", "unclear", _RESTART, True),
    13: Meaning("a kernel used a bad address or instruction", "program", _DEBUG, True),
    31: Meaning("a kernel used an illegal address", "program", _DEBUG, True),
    32: Meaning("its command stream was corrupt", "unclear", _RESTART, True),
    43: Meaning("a kernel failed, as by an assertion", "program", _DEBUG, True),
    45: Meaning("work was cancelled after a kill or another error", "none", None, True),
    48: ECC_ERROR,
    62: Meaning("its internal controller halted", "hardware", _RESET),
    63: Meaning("a row of its memory is to be remapped", "hardware"),
    64: Meaning("remapping a row of its memory failed", "hardware", _REPLACE),
    69: Meaning("an engine got a bad command", "unclear", _RESTART, True),
    74: Meaning("an NVLink error", "hardware", _NVLINK),
    79: GPU_LOST,
    92: Meaning("many corrected errors in its memory", "hardware"),
    94: Meaning("a memory error, confined to one program", "hardware", _RESTART, True),
    95: Meaning("a memory error that could not be confined", "hardware", _REPLACE),
    109: Meaning("a context switch timed out", "unclear", _RESET, True),
    119: Meaning("its firmware stopped answering", "driver", _RESET),
    120: Meaning("its firmware failed", "driver", _RESET),
    121: Meaning("a corrected error on its link to the CPU", "hardware"),
    137: Meaning("an illegal access over NVLink", "program", _DEBUG, True),
    140: ECC_ERROR,
    143: Meaning("it failed to initialise", "hardware", _REPLACE),
    154: Meaning("the driver changed what recovery it asks for", "none"),
    171: ECC_ERROR,
    172: ECC_ERROR,
}


def meaning_of(xid: int, fatal: bool) -> Meaning:
    if xid in _OF_VARYING_SEVERITY:
        return Meaning("an NVLink error", "hardware", _NVLINK if fatal else None)
    return MEANINGS.get(xid, Meaning("see NVIDIA's Xid catalogue", "unclear"))


def reason_of_xid(xid: int | None, lost: bool = False) -> str:
    """Return the `reason` of a GPU's fault. Without an Xid, NVML showed a loss or a new error."""
    if xid is None:
        return "gpu.lost" if lost else "gpu.ecc_count"
    return f"gpu.xid_{xid}"


def meaning_of_reason(reason: str) -> tuple[Meaning | None, int | None]:
    """Return the meaning and the Xid behind a reason from `reason_of_xid`."""
    prefix, _, number = reason.partition("_")
    if prefix == "gpu.xid" and number.isdecimal() and len(number) < 10:
        return meaning_of(int(number), fatal=True), int(number)
    return {"gpu.lost": GPU_LOST, "gpu.ecc_count": ECC_ERROR}.get(reason), None


def pci_address(text: str) -> str:
    """In the form of the kernel log's Xid lines, which have no function number."""
    return text.partition(".")[0].lower()[-10:]
