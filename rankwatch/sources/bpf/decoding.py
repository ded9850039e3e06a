"""Turns the probes' records into events and Python stacks."""

from collections.abc import Iterable, Iterator
from ctypes import sizeof
from functools import lru_cache
from itertools import takewhile
from signal import SIGHUP, SIGKILL, SIGXCPU

from rankwatch.model.clusters import container_at
from rankwatch.model.events import (
    BeatingFast,
    CollectiveFailed,
    CoreDumped,
    Described,
    Disconnected,
    Event,
    Executed,
    Exited,
    FilesOpen,
    Forked,
    GroupFormed,
    Measured,
    NcclMapped,
    Noticed,
    OomKilled,
    PythonMapped,
    Refused,
    Signalled,
    StackTaken,
    TorchMapped,
)
from rankwatch.model.last_moments import CoreDump, FailedSyscall, Resource, ThreadStack
from rankwatch.model.masking import mask_path, mask_text
from rankwatch.model.memory import NO_LIMIT
from rankwatch.model.process import (
    SECOND,
    FileLocation,
    Omission,
    OomKill,
    OomScope,
    Origin,
    Process,
    ProcessExit,
    ProcessKey,
    ProcessMemory,
    Signal,
    SignalSender,
    Trap,
)
from rankwatch.model.report import FileUse, Frame
from rankwatch.model.text import decode
from rankwatch.sources import proc
from rankwatch.sources.bpf import layout
from rankwatch.sources.proc import PAGE

_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}

_ORIGINS: list[Origin] = [
    "process",
    "cgroup_kill",
    "parent_death",
    "namespace_end",
    "fault",
    "kernel",
]
_SENT_BY_A_PROCESS = _ORIGINS[:4]
# A mapping that splits another needs two entries.
_MAPPINGS_AT_ONCE = 2
_ACCESSES = [None, "read", "write", "execute"]
_RESOURCES: list[Resource] = [
    "space", "quota", "open_files", "node_files", "cgroup_tasks", "user_tasks", "node_tasks",
    "mappings", "address_space",
]  # fmt: skip
_OMISSIONS: dict[int, Omission] = {
    layout.OMITTED_OUTPUT: "output",
    layout.OMITTED_CHILDREN: "children",
    layout.OMITTED_STACK: "stack",
    layout.OMITTED_CALL: "failed_call",
}
_OOM_SCOPES: dict[int, OomScope] = {0: "host", 1: "cpuset", 2: "memory_policy", 3: "cgroup"}


def decode_stack(record: bytes) -> ThreadStack:
    event = layout.StackEvent.from_buffer_copy(record)
    return ThreadStack(
        time=event.header.time,
        thread=event.thread,
        name=decode(event.thread_name),
        is_main=bool(event.is_main),
        complete=bool(event.complete),
        frames=list(_frames(record[sizeof(event) :])),
        signal=event.signal,
    )


def _frames(data: bytes) -> Iterator[Frame]:
    position, file = 0, ""
    while position < len(data):
        frame = layout.Frame.from_buffer_copy(data, position)
        name_start = position + sizeof(frame) + frame.file_size
        if frame.file_width:
            file = mask_path(_text(data[position + sizeof(frame) : name_start], frame.file_width))
        position = name_start + frame.name_size
        function = mask_path(_text(data[name_start:position], frame.name_width))
        yield Frame(file, frame.line if frame.line > 0 else None, function)


def _text(characters: bytes, width: int) -> str:
    return characters.decode(_ENCODINGS.get(width, "latin-1"), "replace")


def decode_record(record: bytes, variables: frozenset[str]) -> Iterator[Event]:
    header = layout.Header.from_buffer_copy(record)
    key, time = _key(header.subject), header.time
    match header.kind:
        case layout.FORKED:
            fork = layout.ForkEvent.from_buffer_copy(record)
            yield Forked(_process(fork.child), _key(fork.parent))
        case layout.EXECUTED:
            yield _executed(record, variables)
        case layout.SIGNALLED:
            yield Signalled(key, _signal(record))
        case layout.DYING | layout.EXITED:
            end = layout.ExitEvent.from_buffer_copy(record)
            if memory := _memory(end.memory, time):
                yield Measured(key, memory)
            if header.kind == layout.EXITED:
                ended = ProcessExit(time, end.status, end.memory.peak * PAGE or None)
                ended.core_limit, ended.file_limit = _limit(end.core_limit), _limit(end.file_limit)
                ended.omitted = [name for bit, name in _OMISSIONS.items() if end.omitted & bit]
                yield Exited(key, ended)
        case layout.OOM_KILLED:
            yield OomKilled(key, _oom_kill(record))
        case layout.FILES_OPEN:
            yield FilesOpen(key, list(_open_files(record)))
        case layout.DISCONNECTED:
            lost = layout.DisconnectEvent.from_buffer_copy(record)
            yield Disconnected(key, _key(lost.peer), time, bool(lost.unprovoked))
        case layout.NOTICED:
            yield Noticed(_process(layout.ForkEvent.from_buffer_copy(record).child))
        case layout.DESCRIBED:
            yield Described(key, proc.parse_command(record[sizeof(layout.FilesEvent) :]))
        case layout.CORE_DUMPED:
            pattern = mask_text(proc.kernel_setting("kernel.core_pattern"))
            appends_pid = proc.kernel_setting("kernel.core_uses_pid") == "1"
            folder = mask_text(_path(record[sizeof(layout.FilesEvent) :]) or "/")
            yield CoreDumped(key, CoreDump(pattern, appends_pid, folder))
        case layout.STACK_TAKEN:
            yield StackTaken(key, decode_stack(record))
        case layout.REFUSED:
            if failed := _failed_syscall(record):
                yield Refused(key, failed)
        case layout.PYTHON_MAPPED:
            yield PythonMapped(key)
        case layout.TORCH_MAPPED:
            yield TorchMapped(key)
        case layout.NCCL_MAPPED:
            yield NcclMapped(key)
        case layout.BEATING_FAST:
            yield BeatingFast(key)
        case layout.COLLECTIVE_FAILED:
            yield CollectiveFailed(key)
        case layout.GROUP_FORMED:
            group = layout.GroupEvent.from_buffer_copy(record)
            yield GroupFormed(key, group.rank, group.size)


def _executed(record: bytes, variables: frozenset[str]) -> Executed:
    event = layout.ExecEvent.from_buffer_copy(record)
    text = record[sizeof(event) :]
    process, *ancestors = _lineage(event.lineage)
    # A perf buffer pads the record.
    process.container = container_at(_path(text[event.arguments_end :].partition(b"\0\0")[0]))
    return Executed(
        process,
        ancestors,
        proc.parse_command(text[event.variables_end : event.arguments_end]),
        proc.parse_variables(text[: event.variables_end], variables),
    )


def _signal(record: bytes) -> Signal:
    event = layout.SignalEvent.from_buffer_copy(record)
    text = record[sizeof(event) :]
    origin = _ORIGINS[event.origin]
    signal = Signal(
        time=event.header.time,
        number=event.number,
        origin=origin,
        handled=bool(event.handled),
        thread=event.thread,
        memory=_memory(event.memory, event.header.time),
        thread_name=decode(event.thread_name),
    )
    if origin == "fault":
        signal.code, signal.address = event.code, event.address
        signal.trap = Trap(
            instruction=event.instruction or None,
            access=_ACCESSES[event.access],
            library=_place(event.code_place, text, 0),
            file=_place(event.data_place, text, event.code_place.path_end),
        )
    elif origin == "kernel":
        if event.number in (SIGXCPU, SIGKILL) and event.cpu_time >= event.cpu_limit * SECOND:
            signal.cpu_limit = event.cpu_limit
    elif origin in _SENT_BY_A_PROCESS and event.sender[0].kernel_pid:
        command, exe = text[: event.arguments_end], text[event.arguments_end : event.exe_end]
        cgroup = text[event.exe_end : event.cgroup_end]
        sender = signal.sender = _sender(bytes(event.sender), command, exe, cgroup)
        # A shell whose terminal has closed passes the hangup on to its jobs.
        if event.number == SIGHUP and event.sender_hung_up and sender.process.is_shell:
            signal.origin, signal.sender = "kernel", None
    return signal


@lru_cache(maxsize=1)  # a launcher signals one rank after the other
def _sender(lineage: bytes, command: bytes, exe: bytes, cgroup: bytes) -> SignalSender:
    processes = layout.Process * (len(lineage) // sizeof(layout.Process))
    process, *ancestors = _lineage(processes.from_buffer_copy(lineage))
    return SignalSender(
        process=process,
        command=proc.parse_command(command),
        exe=mask_text(_path(exe) or "") or None,
        cgroup=_cgroup_path(cgroup),
        ancestors=ancestors,
    )


def _failed_syscall(record: bytes) -> FailedSyscall | None:
    event = layout.FailedSyscallEvent.from_buffer_copy(record)
    text = record[sizeof(event) :]
    failed = FailedSyscall(event.header.time, _RESOURCES[event.shortage], used=event.used or None)
    failed.limit, failed.place = _limit(event.limit) or None, _place(event.place, text, 0)
    if failed.resource == "cgroup_tasks":
        failed.cgroup = _cgroup_path(text)
    if failed.resource == "mappings":
        failed.limit = int(proc.kernel_setting("vm.max_map_count") or NO_LIMIT)
        if event.used + _MAPPINGS_AT_ONCE < failed.limit:
            return None
        failed.used = min(event.used, failed.limit)  # the kernel allows one more
    return failed


def _place(place: layout.Place, text: bytes, start: int) -> FileLocation | None:
    path = _path(text[start : place.path_end]) if place.known else None
    if not path:
        return None
    mount = _path(text[place.mount_start : place.path_end]) or "/"
    tmpfs_size = place.capacity if place.tmpfs else None
    return FileLocation(
        mask_text(path), mask_text(mount), place.offset, place.size, place.inode, tmpfs_size
    )


def _limit(value: int) -> int | None:
    return value if value < NO_LIMIT else None


def _oom_kill(record: bytes) -> OomKill:
    event = layout.OomEvent.from_buffer_copy(record)
    text = record[sizeof(event) :]
    kill = OomKill(
        time=event.header.time,
        scope=_OOM_SCOPES.get(event.constraint),
        forced=bool(event.forced),
        victim_cgroup=_cgroup_path(text[event.limit_cgroup_end : event.victim_cgroup_end]),
    )
    if 0 < event.limit * PAGE < NO_LIMIT:
        kill.limit, kill.usage = event.limit * PAGE, event.usage * PAGE
        kill.limit_cgroup = _cgroup_path(text[: event.limit_cgroup_end])
    return kill


def _open_files(record: bytes) -> Iterator[FileUse]:
    event = layout.FilesEvent.from_buffer_copy(record)
    text, start = record[sizeof(event) :], 0
    for file in event.files[: event.count]:
        if path := _path(text[start : file.path_end]):
            yield FileUse(mask_text(path), file.size, "writing" if file.writing else "reading")
        start = file.path_end


def _key(key: layout.ProcessKey) -> ProcessKey:
    return ProcessKey(key.pid, key.start)


def _process(process: layout.Process) -> Process:
    return Process(
        key=_key(process.key),
        uid=process.uid,
        comm=decode(process.comm),
        program=decode(process.program or process.comm),
        ns_pid=process.ns_pid,
        pid_namespace=process.pid_namespace,
        kernel_pid=process.kernel_pid,
        is_setid=bool(process.ids_differ),
    )


def _lineage(processes: Iterable[layout.Process]) -> list[Process]:
    return [_process(process) for process in takewhile(lambda each: each.kernel_pid, processes)]


def _memory(memory: layout.Memory, time: int) -> ProcessMemory | None:
    if not memory.known:
        return None
    pages = (memory.anon, memory.file, memory.shmem, memory.swap, memory.peak)
    return ProcessMemory(time, *(count * PAGE for count in pages))


def _path(components: bytes) -> str | None:
    if not components:
        return None
    return "/" + decode(b"/".join(reversed([name for name in components.split(b"\0") if name])))


def _cgroup_path(components: bytes) -> str | None:
    reaches_root = components == b"\0" or components.endswith(b"\0\0")
    return _path(components) if reaches_root else None
