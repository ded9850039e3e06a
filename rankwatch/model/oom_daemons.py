"""Programs that kill processes to free memory before the kernel has to."""

import os

from rankwatch.model.messages import msg
from rankwatch.model.process import SignalSender
from rankwatch.model.record import Record
from rankwatch.model.text import unit_of


class Watchdog(Record):
    name: str
    setting: str  # where its threshold is set
    sees_cgroups: bool = True
    kills_for_nothing_else: bool = True


_WATCHDOGS = {
    each.name: each
    for each in (
        Watchdog("earlyoom", msg("-m in /etc/default/earlyoom"), sees_cgroups=False),
        Watchdog("systemd-oomd", msg("ManagedOOMMemoryPressureLimit= on the unit (see oomctl)")),
        Watchdog("oomd", msg("the rules in /etc/oomd")),
        Watchdog("nohang", msg("the thresholds in /etc/nohang"), sees_cgroups=False),
        Watchdog("raylet", "RAY_memory_usage_threshold", kills_for_nothing_else=False),
    )
}


def memory_watchdog(sender: SignalSender) -> Watchdog | None:
    names = [sender.process.program]
    if sender.process.is_interpreter:  # nohang is a script
        names += [os.path.basename(each) for each in sender.command[1:2]]
        names.append(
            (unit_of(sender.cgroup) or "").removesuffix(".service").removesuffix("-desktop")
        )
    return next((_WATCHDOGS[name] for name in names if name in _WATCHDOGS), None)
