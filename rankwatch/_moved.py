"""Keeps the modules of earlier releases importable after they have moved.

Python asks this finder only once a normal import has failed, so the old names need no files.
An old module's name is never given to another module.
"""

from __future__ import annotations

from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

# An old module, and the modules that now have its contents.
MODULES = {
    "cli.bundle_files": ["cli.bundle"],
    "cli.bundles": ["cli.bundle"],
    "cli.following": ["cli.events"],
    "cli.hosts.replying": ["cli.hosts.remote"],
    "cli.reading": ["cli.lookup", "cli.arguments"],
    "cli.run.relay": ["cli.run.signals"],
    "cli.run.witness": ["cli.run.signals"],
    "client.finding": ["client.locate"],
    "client.plans": ["client.calls"],
    "daemon.announcing": ["daemon.notify"],
    "daemon.answering": ["daemon.api.why"],
    "daemon.archive": ["daemon.store_writer"],
    "daemon.background": ["daemon.threads"],
    "daemon.bundling": ["query.bundles", "daemon.api.why"],
    "daemon.callers": ["daemon.api.callers"],
    "daemon.checkpoints": ["daemon.save_intervals"],
    "daemon.commands": ["daemon.api.run"],
    "daemon.following": ["daemon.api.events"],
    "daemon.gpu_monitor": ["daemon.collect.gpus"],
    "daemon.inspecting": ["daemon.collect.processes"],
    "daemon.intake": ["daemon.event_reader"],
    "daemon.listener": ["daemon.api.server"],
    "daemon.listening": ["daemon.collect.output"],
    "daemon.live_stacks": ["daemon.collect.stacks"],
    "daemon.paging": ["daemon.on_event"],
    "daemon.placing": ["daemon.placement"],
    "daemon.privacy": ["query.reports"],
    "daemon.queries": ["query.reports"],
    "daemon.recovery": ["query.recovery"],
    "daemon.registering": ["daemon.api.register"],
    "daemon.sampling": ["daemon.collect.memory"],
    "daemon.server": ["daemon.api.server"],
    "daemon.settling": ["daemon.api.why"],
    "daemon.shares": ["daemon.threads"],
    "daemon.sharing": ["query.bundles"],
    "daemon.snapshot": ["query.snapshot"],
    "daemon.stack_sampling": ["daemon.collect.stacks"],
    "daemon.store_thread": ["daemon.store_writer"],
    "daemon.turns": ["daemon.api.callers"],
    "daemon.user_names": ["daemon.collect.processes"],
    "daemon.verdicts": ["daemon.notify"],
    "daemon.vigil": ["daemon.collect.hangs"],
    "diagnosis.aftermath": ["diagnosis.report"],
    "diagnosis.assembly": ["diagnosis.report"],
    "diagnosis.chain": ["diagnosis.root_cause"],
    "diagnosis.consequences": ["diagnosis.rules.consequences", "diagnosis.links"],
    "diagnosis.exceptions": ["diagnosis.rules.exceptions"],
    "diagnosis.exits": ["diagnosis.rules.exits"],
    "diagnosis.faults": ["diagnosis.rules.crashes"],
    "diagnosis.gpu_faults": ["diagnosis.rules.gpu"],
    "diagnosis.gpu_state": ["diagnosis.rules.gpu"],
    "diagnosis.hangs.blockages": ["diagnosis.hangs.messages"],
    "diagnosis.hangs.presumption": ["diagnosis.hangs.classify"],
    "diagnosis.hangs.standstill": ["diagnosis.hangs.classify"],
    "diagnosis.hangs.wording": ["diagnosis.hangs.messages"],
    "diagnosis.incidents": ["diagnosis.rules.group_kills"],
    "diagnosis.indexed": ["diagnosis.case"],
    "diagnosis.logs.blame": ["diagnosis.logs.root_cause"],
    "diagnosis.logs.episode": ["diagnosis.logs.last_failure"],
    "diagnosis.logs.gathering": ["diagnosis.logs.processes"],
    "diagnosis.logs.hints": ["diagnosis.logs.kills"],
    "diagnosis.logs.naming": ["diagnosis.logs.root_cause"],
    "diagnosis.logs.raisers": ["diagnosis.logs.processes"],
    "diagnosis.losses": ["diagnosis.root_cause"],
    "diagnosis.memory.shortage": ["diagnosis.memory.oom_limit"],
    "diagnosis.memory.story": ["diagnosis.memory.patterns"],
    "diagnosis.nodes.absence": ["diagnosis.nodes.missing"],
    "diagnosis.nodes.blame": ["diagnosis.nodes.root_cause"],
    "diagnosis.nodes.holdups": ["diagnosis.nodes.hangs"],
    "diagnosis.nodes.parts": ["diagnosis.nodes.node_report"],
    "diagnosis.nodes.share": ["diagnosis.nodes.node_report", "model.legacy"],
    "diagnosis.recurrence": ["diagnosis.report"],
    "diagnosis.resources": ["diagnosis.rules.limits"],
    "diagnosis.retrying": ["diagnosis.retry"],
    "diagnosis.sent_signals": ["diagnosis.rules.signals"],
    "diagnosis.stops": ["diagnosis.rules.signals"],
    "diagnosis.unprobed": ["diagnosis.no_ebpf"],
    "diagnosis.unprobed.counted_kills": ["diagnosis.no_ebpf.oom_victim"],
    "diagnosis.unprobed.doubts": ["diagnosis.no_ebpf.confidence"],
    "diagnosis.unprobed.order": ["diagnosis.no_ebpf.order"],
    "diagnosis.unprobed.vanishing": ["diagnosis.no_ebpf.confidence"],
    "model.discretion": ["model.redaction"],
    "model.home": ["model.placement"],
    "model.remains": ["model.last_moments"],
    "model.watchdogs": ["model.oom_daemons"],
    "render.checkup": ["render.doctor"],
    "sources.address_space": ["sources.memory.sampler"],
    "sources.adoption": ["sources.existing_processes"],
    "sources.bpf.batches": ["sources.bpf.syscalls"],
    "sources.bpf.bcc.attaching": ["sources.bpf.bcc.programs"],
    "sources.bpf.bcc.features": ["sources.bpf.bcc.programs"],
    "sources.bpf.bcc.headers": ["sources.bpf.bcc.compiling"],
    "sources.bpf.bcc.linking": ["sources.bpf.bcc.compiling"],
    "sources.bpf.call_sites": ["sources.bpf.heartbeats"],
    "sources.bpf.insight": ["sources.bpf.inspector"],
    "sources.bpf.maps": ["sources.bpf.syscalls"],
    "sources.bpf.outputs": ["sources.bpf.stream_tails"],
    "sources.bpf.polled_files": ["sources.bpf.inspector"],
    "sources.bpf.stacks": ["sources.bpf.decoding"],
    "sources.bpf.standbys": ["sources.bpf.backup_probes"],
    "sources.census": ["sources.memory.holders"],
    "sources.cgroups": ["sources.memory.cgroups"],
    "sources.checkup": ["sources.doctor"],
    "sources.connector": ["sources.netlink"],
    "sources.file_locks": ["sources.rank_state"],
    "sources.homes": ["sources.placement_facts"],
    "sources.leftovers": ["sources.memory.holders"],
    "sources.logs.cleaning": ["sources.logs.reader"],
    "sources.logs.clues": ["sources.logs.lines"],
    "sources.logs.excerpt": ["sources.logs.reader"],
    "sources.logs.progress": ["sources.logs.lines"],
    "sources.logs.stamps": ["sources.logs.lines"],
    "sources.logs.traces": ["sources.logs.local_evidence"],
    "sources.looks": ["sources.rank_state"],
    "sources.oom_counters": ["sources.memory.cgroups"],
    "sources.progress": ["sources.output"],
    "sources.rights": ["sources.job_files"],
    "sources.sampler": ["sources.memory.sampler"],
    "tracking.authorship": ["tracking.output_owner"],
    "tracking.clock": ["tracking.process_facts"],
    "tracking.discovery": ["tracking.job_detection"],
    "tracking.forecast": ["tracking.memory_warning"],
    "tracking.grouping": ["tracking.job_detection"],
    "tracking.headroom": ["tracking.memory_warning"],
    "tracking.homes": ["tracking.placement_rules"],
    "tracking.late_ranks": ["tracking.ranks_without_env"],
    "tracking.pulse": ["tracking.silence"],
    "tracking.remains": ["tracking.process_facts"],
    "tracking.rhythm": ["tracking.silence"],
    "tracking.seating": ["tracking.rank_slots"],
    "tracking.signals": ["tracking.process_facts"],
    "tracking.standing": ["tracking.job_detection"],
    "tracking.steps": ["tracking.wrappers"],
    "tracking.survival": ["tracking.output_owner"],
}
# A name in one of those old modules, and what it is called now.
NAMES = {
    ("cli.reading", "read"): "dispatch",
    ("client.plans", "RESTART_PATIENCE"): "RESTART_TIMEOUT",
    ("daemon.answering", "SECURING_DEADLINE"): "SAVING_DEADLINE",
    ("daemon.archive", "Archive"): "StoreWriter",
    ("daemon.inspecting", "Inspecting"): "ProcessCollector",
    ("daemon.intake", "Intake"): "EventReader",
    ("daemon.listening", "Listening"): "OutputCollector",
    ("daemon.placing", "Placing"): "RankPlacer",
    ("daemon.sampling", "Sampling"): "MemoryCollector",
    ("daemon.shares", "Shares"): "UserThreadQuota",
    ("daemon.stack_sampling", "StackSampling"): "StackCollector",
    ("daemon.turns", "Turns"): "UserRequestLimits",
    ("daemon.vigil", "Vigil"): "HangCollector",
    ("diagnosis.hangs.standstill", "LONG_PATIENCE"): "LONG_WAIT_THRESHOLDS",
    ("diagnosis.hangs.standstill", "Standstill"): "Hang",
    ("diagnosis.hangs.standstill", "find_standstill"): "find_hang",
    ("diagnosis.memory.story", "Story"): "MemoryPattern",
    ("diagnosis.nodes.share", "Share"): "NodeView",
    ("diagnosis.resources", "refusal_behind"): "failed_syscall_behind",
    ("diagnosis.retrying", "Outlook"): "RetryAdvice",
    ("model.home", "Home"): "OriginalCgroup",
    ("model.remains", "Refusal"): "FailedSyscall",
    ("sources.bpf.insight", "BpfInsight"): "BpfInspector",
    ("sources.bpf.standbys", "STANDBYS"): "BACKUP_PROBES",
    ("sources.bpf.standbys", "Standbys"): "BackupProbes",
    ("sources.bpf.standbys", "standby_of"): "backup_of",
    ("sources.census", "take_census"): "find_holders",
    ("sources.homes", "inspect_home"): "inspect_original_cgroup",
    ("tracking.headroom", "Ceiling"): "MemoryLimit",
    ("tracking.headroom", "ceilings"): "memory_limits",
    ("tracking.pulse", "Pulse"): "ActivityMeter",
    ("tracking.remains", "MAX_REFUSALS"): "MAX_FAILED_SYSCALLS",
    ("tracking.remains", "record_remains"): "record_last_moments",
    ("tracking.rhythm", "take_pulse"): "record_activity",
    ("tracking.rhythm", "with_look"): "with_state",
    ("tracking.seating", "Seating"): "RankSlots",
}


class OldModule(ModuleType):
    """Has the contents of its successors, and passes on to them what is assigned to it."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        old = self.__name__.partition(".")[2]
        name = NAMES.get((old, name), name)
        if name[:2] == "__" or isinstance(value, OldModule):  # set by the import itself
            return
        for new in _successors(old):
            if hasattr(new, name):
                setattr(new, name, value)


class MovedModules:
    """Finds and loads the old modules."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "rankwatch" or old not in MODULES:
            return None
        from importlib.machinery import ModuleSpec

        is_package = any(module.startswith(f"{old}.") for module in MODULES)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        old, contents = module.__name__.partition(".")[2], vars(module)
        for new in _successors(old):
            contents |= {name: value for name, value in vars(new).items() if name[:2] != "__"}
        contents |= {name: contents[new] for (where, name), new in NAMES.items() if where == old}


def _successors(old: str) -> list[ModuleType]:
    from importlib import import_module

    return [import_module(f"rankwatch.{new}") for new in MODULES[old]]
