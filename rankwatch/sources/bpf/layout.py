"""The structs of bpf/events.h."""

from ctypes import Structure, c_char, c_int32, c_uint8, c_uint32, c_uint64

NAME_SIZE = 16
MAX_ANCESTORS = 10
MAX_FILES = 16
VARIABLE_PREFIX_SIZE = 32

FORKED, EXECUTED, SIGNALLED, DYING, EXITED, OOM_KILLED, DISCONNECTED, FILES_OPEN = range(8)


class Settings(Structure):
    _fields_ = [("pid_namespace", c_uint32), ("whole_node", c_uint32), ("lost", c_uint64)]


class Watch(Structure):
    _fields_ = [
        ("start", c_uint64),
        ("budget_time", c_uint64),
        ("peak_before_exec", c_uint64),
        ("hung_up", c_uint64),
        ("follow_forks", c_uint32),
        ("dying", c_uint32),
        ("signals_reported", c_uint8 * 32),
    ]


class VariablePrefix(Structure):
    _fields_ = [("bits", c_uint32), ("text", c_char * VARIABLE_PREFIX_SIZE)]


class ProcessKey(Structure):
    _fields_ = [("start", c_uint64), ("pid", c_uint32), ("unused", c_uint32)]


class Process(Structure):
    _fields_ = [
        ("key", ProcessKey),
        ("uid", c_uint32),
        ("kernel_pid", c_uint32),
        ("ns_pid", c_uint32),
        ("pid_namespace", c_uint32),
        ("comm", c_char * NAME_SIZE),
        ("program", c_char * NAME_SIZE),
    ]


class Memory(Structure):
    _fields_ = [(name, c_uint64) for name in ("known", "file", "anon", "swap", "shmem", "peak")]


class Text(Structure):
    """Its bytes follow the event."""

    _fields_ = [("used", c_uint64)]


class Header(Structure):
    _fields_ = [("kind", c_uint64), ("time", c_uint64), ("subject", ProcessKey)]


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
        ("thread", c_uint32),
        ("arguments_end", c_uint32),
        ("exe_end", c_uint32),
        ("cgroup_end", c_uint32),
        ("text", Text),
    ]


class ExitEvent(Structure):
    _fields_ = [("header", Header), ("status", c_uint64), ("memory", Memory)]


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
