"""Failures because something other than memory ran out: disk, /dev/shm, a limit, CPU time."""

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.known_errors import all_matches
from rankwatch.diagnosis.raised import known_error_of
from rankwatch.diagnosis.symptoms import INTERPRETER_SHUTDOWN, ended_by_itself
from rankwatch.model.last_moments import FailedSyscall
from rankwatch.model.process import FileLocation
from rankwatch.model.text import duration, name_cgroup, printable, size

_LINES_AS_ERROR = 4
_LEAKING_TENSORS = (
    "A DataLoader takes one for each tensor of a batch that is kept, so clone() what you keep."
)


def explain_shortage(case: Case) -> Verdict | None:
    if not ended_by_itself(case):
        return None
    output = case.member.output
    last_words = "\n".join(output.lines[-_LINES_AS_ERROR:]) if output else ""
    error = case.raised.text if case.raised else last_words
    if syscall := failed_syscall_behind(case, error):
        verdict = _of_failed_syscall(case, syscall)
        verdict.basis = ["The kernel refused one of its system calls for that, and it then failed."]
        return verdict
    return _from_text(case, error)


def failed_syscall_behind(case: Case, error: str) -> FailedSyscall | None:
    """Return the failed system call that led to this error, which must be one that it can."""
    leads_to_it = {resource for row in all_matches(error) for resource in row.follows}
    recent = [
        each
        for each in case.job.record_of(case.member).refusals
        if abs((case.time or 0) - each.time) <= INTERPRETER_SHUTDOWN
        and each.resource in leads_to_it
    ]
    # After the first, every log line and temporary file is refused too.
    before = [each for each in recent if each.time <= (case.time or 0)] or recent
    named = [each for each in before if each.place and each.place.path.rpartition("/")[2] in error]
    return next(iter(named or [each for each in before if each.place] or before[::-1]), None)


def explain_cpu_limit(case: Case) -> Verdict | None:
    limit = case.trigger.cpu_limit if case.trigger else None
    if limit is None:
        return None
    return Verdict(
        "cpu_limit",
        "observed",
        f"{case.title} used up its CPU time limit of {duration(limit)}.",
        advice=[
            "Raise ulimit -t (LimitCPU= in a unit), or run it on a compute node: login nodes "
            "often set this limit. It counts the time of all threads together."
        ],
        basis=["The kernel sent the signal when its CPU time reached RLIMIT_CPU."],
        ruled_out=["An OOM kill, or a signal from another process."],
    )


def is_shared_memory(place: FileLocation) -> bool:
    return place.tmpfs_size is not None and place.path.startswith(("/dev/shm/", "/run/shm/"))


def shared_memory_full(case: Case, place: FileLocation | None) -> Verdict:
    capacity = f", which holds {size(place.tmpfs_size)}," if place and place.tmpfs_size else ""
    return Verdict(
        "shm_full",
        "observed",
        f"{case.title} failed because /dev/shm{capacity} is full.",
        advice=[
            "Make it larger (Docker: --shm-size; Kubernetes: an emptyDir with medium: Memory), "
            "or lower the DataLoader's num_workers or prefetch_factor."
        ],
        ruled_out=["An OOM kill: /dev/shm has a size of its own, whatever RAM is free."],
        reason="shm.no_space",
    )


def _of_failed_syscall(case: Case, syscall: FailedSyscall) -> Verdict:
    if syscall.place and is_shared_memory(syscall.place):
        return shared_memory_full(case, syscall.place)
    if syscall.resource in ("space", "quota"):
        return _disk_full(case, syscall.place, syscall.resource == "quota")
    use = f"{syscall.used:,} of " if syscall.used else ""
    count = f"{use}{syscall.limit:,}" if syscall.limit else "all"
    match syscall.resource:
        case "open_files":
            what = f"open files: {count} (ulimit -n)"
            advice = f"Raise ulimit -n, and look for files that are not closed. {_LEAKING_TENSORS}"
        case "node_files":
            what = "open files on the whole node (fs.file-max)"
            advice = "Find what holds them with lsof, or raise fs.file-max."
        case "cgroup_tasks":
            owner = name_cgroup(syscall.cgroup, case.job.pod) if syscall.cgroup else "its cgroup"
            what = f"processes and threads: {count} (pids.max of {owner})"
            advice = "Raise TasksMax= (Docker: --pids-limit), or start fewer threads and workers."
        case "user_tasks":
            what = f"processes and threads for its user: {count} (ulimit -u)"
            advice = "Raise ulimit -u, or lower OMP_NUM_THREADS and num_workers."
        case "node_tasks":
            what = "processes and threads on the whole node"
            advice = "Compare `ps -eL | wc -l` with kernel.threads-max and kernel.pid_max."
        case "mappings":
            what = f"memory mappings: {count} (vm.max_map_count)"
            advice = f"Raise vm.max_map_count, or map fewer files at once. {_LEAKING_TENSORS}"
        case _:
            taken, limit = size(syscall.used or 0), size(syscall.limit or 0)
            what = f"address space: it asked for more at {taken} of {limit} (ulimit -v)"
            advice = "Remove ulimit -v: CUDA and threads reserve far more addresses than they use."
    return _limit_reached(case, f"limit.{syscall.resource}", what, advice)


def _limit_reached(case: Case, reason: str, what: str, advice: str) -> Verdict:
    return Verdict(
        "resource_limit",
        "observed",
        f"{case.title} reached the limit on {what}.",
        advice=[advice],
        ruled_out=["A lack of RAM, or a kill: it failed by itself."],
        reason=reason,
    )


def _disk_full(case: Case, place: FileLocation | None, quota: bool) -> Verdict:
    disk = printable(place.mount) if place else "a disk"
    file = f" {printable(place.path)}" if place else ""
    state = f"its user's quota on {disk} is used up" if quota else f"{disk} is full"
    return Verdict(
        "disk_full",
        "observed",
        f"{case.title} could not write{file}: {state}.",
        advice=[
            f"Free space on {disk} or write elsewhere, and keep fewer checkpoints (Trainer: "
            "save_total_limit). If df shows room, df -i may show that it is out of inodes."
        ],
        ruled_out=["A bug in the code that was writing, whatever its message says."],
        missing=[] if place else ["Which file system: the call that failed had no open file."],
        reason="disk.quota" if quota else "disk.no_space",
    )


def _from_text(case: Case, error: str) -> Verdict | None:
    """Adds what a watched job shows to these known errors. Others get the words of their rows."""
    known = known_error_of(case)
    reason = known.reason if known else None
    names_no_file = "'/" not in error
    if reason == "shm.no_space" or (
        reason == "disk.no_space" and case.job.shared_memory_was_full and names_no_file
    ):
        verdict = shared_memory_full(case, None)
    elif reason in ("disk.no_space", "disk.quota"):
        verdict = _disk_full(case, None, reason == "disk.quota")
        if not case.job.node.sees_signals:
            verdict.missing = ["Which file system, which may be a tmpfs: only eBPF sees the call."]
    elif reason == "limit.open_files":
        limit = case.member.exit and case.member.exit.file_limit
        what = f"open files: {limit:,} (ulimit -n)" if limit else "open files (ulimit -n)"
        verdict = _limit_reached(case, reason, what, f"Raise ulimit -n. {_LEAKING_TENSORS}")
    elif reason == "limit.threads":
        what = "threads, or on the address space for their stacks"
        advice = (
            "Start fewer threads and workers, or raise ulimit -u or the container's pids limit."
        )
        verdict = _limit_reached(case, reason, what, advice)
    else:
        return None
    return verdict.replace(confidence="inferred", basis=["Its exception says so."])
