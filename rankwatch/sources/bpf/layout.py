"""The structs of bpf/events.h."""

from ctypes import Structure, c_char, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64

NAME_SIZE = 16
MAX_ANCESTORS = 10
MAX_FILES = 16
TEXT_SIZE = 8192
MAX_PIECE = 4096
VARIABLE_PREFIX_SIZE = 32
OUTPUT_SIZE = 16384
OUTPUT_PIECE = 1024
OUTPUT_MARKS = 128
MAX_CALL_SITES = 64
MAX_COMMUNICATORS = 32
RECENT_CALLS = 16
UNKNOWN_SIZE = 0xFFFFFFFFFFFF
PATH_SIZE = 1024
LARGE_PROCESS = 4 << 20

(
    FORKED, EXECUTED, SIGNALLED, DYING, EXITED, OOM_KILLED, DISCONNECTED, FILES_OPEN,
    NOTICED, DESCRIBED, CORE_DUMPED, STACK_TAKEN, REFUSED, TORCH_MAPPED, GROUP_FORMED,
    PYTHON_MAPPED, NCCL_MAPPED, BEATING_FAST, COLLECTIVE_FAILED, OUTPUTS_CROWDED,
) = range(20)  # fmt: skip
(
    NCCL_CALL, NCCL_POLL, NCCL_INIT, NCCL_INIT_SCALABLE, NCCL_SPLIT,
    GLOO_WORK, GLOO_TRANSFER, GLOO_FINISHED, GLOO_FAILED, NCCL_WORK, NCCL_ABORT,
) = range(11)  # fmt: skip
OP_BROADCAST, OP_ALL_REDUCE, OP_REDUCE, OP_ALL_GATHER, OP_GATHER, OP_SCATTER = 0, 1, 3, 4, 7, 8
OP_REDUCE_SCATTER, OP_ALL_TO_ALL, OP_SEND, OP_RECV = 9, 11, 12, 13
OP_COALESCED, OP_UNKNOWN = 17, 100
OLDEST_COLLECTIVE, OLDEST_TRANSFER, LAST_POLLED = range(3)
OMITTED_OUTPUT, OMITTED_CHILDREN, OMITTED_STACK, OMITTED_CALL = 1, 2, 4, 8
SAVED_COPY = 2


class Settings(Structure):
    _fields_ = [
        ("pid_namespace", c_uint32),
        ("whole_node", c_uint32),
        ("direct_map_symbol", c_uint64),
        ("page_size", c_uint64),
        *((name, c_int64) for name in ("most_processes", "most_outputs", "outputs_removed")),
    ]


class Usage(Structure):
    _fields_ = [
        ("lost", c_uint64),
        ("descendants", c_int64),
        ("outputs", c_int64),
        ("crowded_time", c_uint64),
        ("registers_offset", c_uint64),
    ]


class Watch(Structure):
    _fields_ = [
        ("start", c_uint64),
        ("budget_time", c_uint64),
        ("peak_before_exec", c_uint64),
        ("hung_up", c_uint64),
        ("request_stack_time", c_uint64),
        ("traceback_file", c_uint64),
        ("traceback_time", c_uint64),
        ("descendants", c_int64),
        ("head", c_uint32),
        ("follow_forks", c_uint8),
        ("dying", c_uint8),
        ("omitted", c_uint16),
        ("stacks_taken", c_uint32),
        ("needs_description", c_uint16),
        ("variables_size", c_uint16),
        ("signals_reported", c_uint8 * 32),
    ]


class VariablePrefix(Structure):
    _fields_ = [("bits", c_uint32), ("text", c_char * VARIABLE_PREFIX_SIZE)]


class ProcessKey(Structure):
    _fields_ = [("start", c_uint64), ("pid", c_uint32), ("stream", c_uint32)]


class Process(Structure):
    _fields_ = [
        ("key", ProcessKey),
        ("uid", c_uint32),
        ("kernel_pid", c_uint32),
        ("ns_pid", c_uint32),
        ("pid_namespace", c_uint32),
        ("ids_differ", c_uint64),
        ("comm", c_char * NAME_SIZE),
        ("program", c_char * NAME_SIZE),
    ]


class Memory(Structure):
    _fields_ = [(name, c_uint64) for name in ("known", "file", "anon", "swap", "shmem", "peak")]


class MemorySample(Structure):
    _fields_ = [("key", ProcessKey), ("memory", Memory), ("locked", c_uint64), ("pinned", c_uint64)]


class Text(Structure):
    """Its bytes follow the event."""

    _fields_ = [("used", c_uint64)]


class Header(Structure):
    _fields_ = [("kind", c_uint32), ("size", c_uint32), ("time", c_uint64), ("subject", ProcessKey)]


class Place(Structure):
    _fields_ = [
        *((name, c_uint64) for name in ("known", "offset", "size", "inode", "tmpfs", "capacity")),
        ("mount_start", c_uint32),
        ("path_end", c_uint32),
    ]


class PythonLayout(Structure):
    _fields_ = [
        (name, c_uint16)
        for name in (
            "runtime_interpreters", "interpreter_next", "interpreter_threads",
            "thread_next", "thread_id", "thread_native_id", "thread_frame", "cframe_frame",
            "frame_previous", "frame_code", "frame_instruction", "frame_owner",
            "code_file", "code_name", "code_first_line", "code_lines", "code_instructions",
            "code_first_traceable", "object_type", "bytes_size", "bytes_data",
            "string_length", "string_state", "string_ascii_data", "string_wide_data",
            "line_format",
        )
    ]  # fmt: skip


class Interpreter(Structure):
    _fields_ = [
        ("start", c_uint64),
        ("start_stack", c_uint64),
        ("runtime", c_uint64),
        ("code_type", c_uint64),
        ("string_type", c_uint64),
        ("layout", PythonLayout),
    ]


class OutputMark(Structure):
    _fields_ = [("time", c_uint64), ("position", c_uint32), ("script", c_uint32)]


class Output(Structure):
    _fields_ = [
        ("written", c_uint64),
        ("marks_made", c_uint64),
        ("save_before", c_uint64),
        ("marks", OutputMark * OUTPUT_MARKS),
        ("bytes", c_uint8 * (OUTPUT_SIZE + OUTPUT_PIECE)),
    ]


class CallSite(Structure):
    _fields_ = [
        ("address", c_uint64),
        *((name, c_uint8) for name in ("kind", "op", "communicator", "data")),
        ("number_at", c_uint16),
        ("op_at", c_uint16),
    ]


class CallSites(Structure):
    _fields_ = [
        ("start", c_uint64),
        ("time_per_hit", c_uint64),
        ("sites", CallSite * MAX_CALL_SITES),
    ]


class Communicator(Structure):
    _fields_ = [
        *((name, c_uint64) for name in ("address", "identity", "count", "transfers", "time")),
        *((name, c_uint64) for name in ("work", "polled", "last")),
        ("recent", c_uint64 * RECENT_CALLS),
        ("rank", c_int32),
        ("size", c_int32),
        ("in_use", c_uint16),
        ("is_gloo", c_uint16),
    ]


class ItemKey(Structure):
    _fields_ = [("process", ProcessKey), ("item", c_uint64)]


class Formed(Structure):
    _fields_ = [
        *((name, c_uint64) for name in ("identity", "count", "splits")),
        ("rank", c_int32),
        ("size", c_int32),
    ]


class Work(Structure):
    _fields_ = [
        *((name, c_uint64) for name in ("communicator", "number", "elements", "queued", "seen")),
        ("op", c_uint32),
        ("by_main_thread", c_uint32),
    ]


class Forming(Structure):
    _fields_ = [
        *((name, c_uint64) for name in ("result", "before", "identity")),
        ("rank", c_int32),
        ("size", c_int32),
    ]


class Heartbeat(Structure):
    _fields_ = [
        *((name, c_uint64) for name in ("paid_until", "alarmed", "failed", "aborted")),
        ("reductions", c_uint64),
        ("hits", c_uint64 * MAX_CALL_SITES),
        ("oldest", c_uint32),
        ("caller", c_uint32),
        ("forming", Forming),
        ("communicators", Communicator * MAX_COMMUNICATORS),
    ]


class PolledPath(Structure):
    _fields_ = [("size", c_int32), ("repeats", c_int32), ("path", c_char * PATH_SIZE)]


class SelfCheck(Structure):
    _fields_ = [
        ("process", Process),
        *((name, c_uint64) for name in ("thread", "start_stack", "file_limit")),
        ("text", Text),
        ("path", c_uint8 * (TEXT_SIZE + MAX_PIECE)),
    ]


class ForkEvent(Structure):
    _fields_ = [("header", Header), ("parent", ProcessKey), ("child", Process)]


class ExecEvent(Structure):
    _fields_ = [
        ("header", Header),
        ("lineage", Process * (MAX_ANCESTORS + 1)),
        ("variables_end", c_uint32),
        ("arguments_end", c_uint32),
        ("text", Text),
    ]


class SignalEvent(Structure):
    _fields_ = [
        ("header", Header),
        ("number", c_uint32),
        ("origin", c_uint32),
        ("code", c_int32),
        ("handled", c_uint32),
        ("address", c_uint64),
        ("memory", Memory),
        ("sender", Process * (MAX_ANCESTORS + 1)),
        ("thread_name", c_char * NAME_SIZE),
        ("cpu_limit", c_uint64),
        ("cpu_time", c_uint64),
        ("instruction", c_uint64),
        ("code_place", Place),
        ("data_place", Place),
        ("access", c_uint32),
        ("sender_hung_up", c_uint32),
        ("thread", c_uint32),
        ("arguments_end", c_uint32),
        ("exe_end", c_uint32),
        ("cgroup_end", c_uint32),
        ("text", Text),
    ]


class ExitEvent(Structure):
    _fields_ = [
        ("header", Header),
        ("status", c_uint64),
        ("omitted", c_uint64),
        ("core_limit", c_uint64),
        ("file_limit", c_uint64),
        ("memory", Memory),
    ]


class OomEvent(Structure):
    _fields_ = [
        ("header", Header),
        ("constraint", c_uint32),
        ("forced", c_uint32),
        ("limit", c_uint64),
        ("usage", c_uint64),
        ("limit_cgroup_end", c_uint32),
        ("victim_cgroup_end", c_uint32),
        ("text", Text),
    ]


class DisconnectEvent(Structure):
    _fields_ = [("header", Header), ("peer", ProcessKey), ("unprovoked", c_uint64)]


class OpenFile(Structure):
    _fields_ = [("size", c_uint64), ("writing", c_uint32), ("path_end", c_uint32)]


class FilesEvent(Structure):
    _fields_ = [
        ("header", Header),
        ("count", c_uint64),
        ("files", OpenFile * MAX_FILES),
        ("text", Text),
    ]


class FailedSyscallEvent(Structure):
    _fields_ = [
        ("header", Header),
        ("shortage", c_uint64),
        ("limit", c_uint64),
        ("used", c_uint64),
        ("place", Place),
        ("text", Text),
    ]


class GroupEvent(Structure):
    _fields_ = [("header", Header), ("rank", c_int32), ("size", c_int32)]


class Frame(Structure):
    _fields_ = [
        ("line", c_int32),
        ("file_size", c_uint16),
        ("name_size", c_uint16),
        ("file_width", c_uint32),
        ("name_width", c_uint32),
    ]


class StackEvent(Structure):
    _fields_ = [
        ("header", Header),
        ("thread_name", c_char * NAME_SIZE),
        ("thread", c_uint32),
        ("signal", c_uint32),
        ("is_main", c_uint32),
        ("complete", c_uint32),
        ("used", c_uint64),
    ]


# Names of earlier releases.
RefusalEvent = FailedSyscallEvent
