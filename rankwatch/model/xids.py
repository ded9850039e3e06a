"""What NVIDIA's Xid errors mean. Actions follow NVIDIA's catalogue; blame is a judgement."""

from typing import NamedTuple

from rankwatch.model.messages import msg


class Meaning(NamedTuple):
    text: str  # model/legacy.py looks for it in the first release's summaries
    blame: str
    action: str | None = None  # None for one that ends no program
    one_process: bool = False  # it leaves the GPU's other users alone


_DEBUG = msg(
    "Run the job again with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer, to find the "
    "kernel. Suspect the GPU only if other programs also fail on it."
)
_RESTART = msg("Run the job again. If the error repeats only on this GPU, tell an administrator.")
_RESET = msg(
    "Run the job on another node, and ask an administrator to reset this GPU (nvidia-smi -r)."
)
_REPLACE = msg("Run the job on another node, and ask an administrator to reset and test this GPU.")
_REBOOT = msg(
    "Run it again on another node. An administrator has to reboot this one, and should check the "
    "GPU's seating, power and cooling."
)
_NVLINK = msg("Run the job on another node, and ask an administrator to check this GPU's NVLinks.")
_RESTART_VM = msg("Run the job on another node, or restart this virtual machine first.")
_SWITCH = msg(
    "Run the job on another node. Ask an administrator to reset this one's GPUs and NVSwitches "
    "together, or to reboot it."
)
_REBOOT_ONLY = msg("Run the job on another node. Ask an administrator to reboot this one.")

CANCELLED = 45
# What Xid 154 asks for, by its code. The others need no administrator, or not for this node.
RECOVERIES = {1: "reset", 2: "reboot", 4: "reset"}

GPU_LOST = Meaning(msg("it fell off the bus"), "hardware", _REBOOT)
ECC_ERROR = Meaning(msg("an uncorrectable error in its memory"), "hardware", _REPLACE)
CANCELLED_FOR_ANOTHER = Meaning(
    msg("its work was cancelled after an error that need not be its own"), "unclear", _RESTART, True
)
_OF_VARYING_SEVERITY = range(144, 151)
_BAD_COMMANDS = Meaning(msg("it was sent invalid commands"), "unclear", _RESTART, True)
_BAD_ACCESS_BY_DRIVER = Meaning(msg("the driver made a forbidden access"), "driver")
_TEST_MESSAGE = Meaning(msg("a test message of the board's management"), "none")
# Each unit has a number of its own.
_ENGINES = {
    msg("a copy engine"): (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)),
    msg("a video decoder"): (68, 83, 84, 88, 89, 96, 97, 98),
    msg("a JPEG decoder"): (82, *range(99, 106)),
    msg("an optical flow engine"): (86, 139),
}
MEANINGS = {
    8: Meaning(msg("a channel stopped making progress"), "unclear", _RESTART, True),
    11: _BAD_COMMANDS,
    13: Meaning(msg("a kernel used a bad address or instruction"), "program", _DEBUG, True),
    25: _BAD_COMMANDS,
    31: Meaning(msg("a kernel used an illegal address"), "program", _DEBUG, True),
    32: Meaning(msg("its command stream was corrupt"), "unclear", _RESTART, True),
    37: Meaning(msg("its firmware was given a command that it lacks"), "driver"),
    38: Meaning(msg("a watchdog of its firmware ran out"), "driver"),
    43: Meaning(msg("a kernel failed, as by an assertion"), "program", _DEBUG, True),
    44: Meaning(msg("a fault while it switched between programs"), "unclear"),
    45: Meaning(msg("work was cancelled after a kill or another error"), "none", None, True),
    46: Meaning(msg("it timed out and stopped working"), "driver", _RESET),
    48: ECC_ERROR,
    54: Meaning(msg("its extra power cable is not connected"), "hardware"),
    60: Meaning(msg("its security or video processor failed"), "unclear", _RESTART, True),
    62: Meaning(msg("its internal controller halted"), "hardware", _RESET),
    63: Meaning(msg("a row of its memory is to be remapped"), "hardware"),
    64: Meaning(msg("remapping a row of its memory failed"), "hardware", _REPLACE),
    66: _BAD_ACCESS_BY_DRIVER,
    67: _BAD_ACCESS_BY_DRIVER,
    69: Meaning(msg("an engine got a bad command"), "unclear", _RESTART, True),
    74: Meaning(msg("an NVLink error"), "hardware", _NVLINK),
    78: Meaning(msg("a virtual GPU could not be started"), "driver"),
    79: GPU_LOST,
    80: Meaning(msg("commands were corrupted on their way to it"), "unclear", _RESTART, True),
    92: Meaning(msg("many corrected errors in its memory"), "hardware"),
    93: Meaning(msg("the flash memory for its records is written too often"), "hardware"),
    94: Meaning(msg("a memory error, confined to one program"), "hardware", _RESTART, True),
    95: Meaning(msg("a memory error that could not be confined"), "hardware", _REPLACE),
    106: _TEST_MESSAGE,
    107: _TEST_MESSAGE,
    109: Meaning(msg("a context switch timed out"), "unclear", _RESET, True),
    110: Meaning(msg("its security hardware found a fault"), "hardware", _RESET),
    119: Meaning(msg("its firmware stopped answering"), "driver", _RESET),
    120: Meaning(msg("its firmware failed"), "driver", _RESET),
    121: Meaning(msg("a corrected error on its link to the CPU"), "hardware"),
    136: Meaning(msg("an NVLink could not be brought up"), "hardware", _RESET),
    137: Meaning(msg("an illegal access over NVLink"), "program", _DEBUG, True),
    140: ECC_ERROR,
    141: Meaning(msg("an error in CUDA's fast path"), "unclear"),
    142: Meaning(msg("a video encoder failed"), "unclear", _RESTART, True),
    143: Meaning(msg("it failed to initialise"), "hardware", _REPLACE),
    151: Meaning(msg("its encryption keys could not be renewed"), "driver", _RESTART_VM),
    152: Meaning(msg("its deep learning accelerator used a bad address"), "unclear"),
    153: Meaning(msg("its deep learning accelerator timed out"), "unclear"),
    154: Meaning(msg("the driver changed what recovery it asks for"), "none"),
    155: Meaning(msg("software reported an NVLink as failed"), "driver", _RESET),
    156: Meaning(msg("a faulty part of it is to be taken out of use"), "hardware", _RESET),
    157: Meaning(msg("a faulty part of it could not be taken out of use"), "hardware"),
    158: Meaning(msg("a timeout that it cannot recover from"), "driver", _RESET),
    159: Meaning(msg("a request over its link to the CPU failed"), "unclear"),
    160: Meaning(msg("a channel of its memory is to be taken out of use"), "hardware"),
    161: Meaning(msg("a channel of its memory could not be taken out of use"), "hardware"),
    162: Meaning(msg("its power smoothing is on again"), "none"),
    163: Meaning(msg("its power smoothing was turned off"), "none"),
    164: Meaning(msg("its power smoothing is nearly worn out"), "hardware"),
    165: Meaning(msg("its power smoothing is worn out"), "hardware"),
    166: Meaning(msg("an NVLink was used before its encryption was ready"), "driver"),
    167: Meaning(msg("a request over PCIe timed out"), "hardware"),
    168: Meaning(msg("errors in a protected region leave it less memory"), "hardware"),
    169: Meaning(msg("its security controller halted"), "driver"),
    170: Meaning(msg("an error on an encrypted NVLink"), "unclear"),
    171: ECC_ERROR,
    172: ECC_ERROR,
    # Not in the catalogue yet. Driver 595 logs it in place of 119, and marks the GPU for a reset.
    175: Meaning(msg("its memory system stopped answering"), "hardware", _RESET),
} | {
    xid: Meaning(msg("{engine} failed", engine=engine), "unclear", _RESTART, True)
    for engine, xids in _ENGINES.items()
    for xid in xids
}


def meaning_of(xid: int, fatal: bool) -> Meaning:
    if xid in _OF_VARYING_SEVERITY:
        return Meaning(msg("an NVLink error"), "hardware", _NVLINK if fatal else None)
    return MEANINGS.get(xid, Meaning(msg("see NVIDIA's Xid catalogue"), "unclear"))


def meaning_of_sxid(fatal: bool) -> Meaning:
    """Return the meaning of an NVSwitch's error, of which the line itself gives the severity."""
    if fatal:
        return Meaning(msg("a fatal error of an NVSwitch"), "hardware", _SWITCH)
    return Meaning(msg("a non-fatal error of an NVSwitch"), "hardware")


def xid_behind(previous: int) -> int:
    """Return the Xid to blame for work that the driver cancelled because of `previous`.

    Under MPS one program's error cancels its neighbours' work, which is no fault of theirs.
    """
    meaning = meaning_of(previous, fatal=True)
    may_be_a_neighbours = meaning.one_process and meaning.blame != "hardware"
    return previous if meaning.action and not may_be_a_neighbours else CANCELLED


def advice_for(action: str, recovery: str | None) -> str:
    """Return the action, or the recovery that the driver asked for if that goes further."""
    if recovery == "reboot" and action != _REBOOT:
        return _REBOOT_ONLY
    return _RESET if recovery and action not in (_REPLACE, _REBOOT, _SWITCH) else action


def reason_of_xid(xid: int | None, lost: bool = False, sxid: int | None = None) -> str:
    """Return the `reason` of a GPU's fault. Without an Xid, NVML showed a loss or a new error."""
    if sxid:
        return f"gpu.sxid_{sxid}"
    if xid is None:
        return "gpu.lost" if lost else "gpu.ecc_count"
    return f"gpu.xid_{xid}"


def meaning_of_reason(reason: str) -> tuple[Meaning | None, int | None]:
    """Return the meaning and the Xid behind a reason from `reason_of_xid`."""
    prefix, _, number = reason.partition("_")
    if prefix == "gpu.xid" and number.isdecimal() and len(number) < 10:
        return meaning_of(int(number), fatal=True), int(number)
    if prefix == "gpu.sxid":
        return meaning_of_sxid(fatal=True), None
    return {"gpu.lost": GPU_LOST, "gpu.ecc_count": ECC_ERROR}.get(reason), None


def pci_address(text: str) -> str:
    """In the form of the kernel log's Xid lines, which have no function number."""
    return text.partition(".")[0].lower()[-10:]
