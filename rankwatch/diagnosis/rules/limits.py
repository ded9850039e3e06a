"""Failures because something other than memory ran out: disk, /dev/shm, a limit, CPU time."""

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.known_errors import all_matches
from rankwatch.diagnosis.raised import known_error_of
from rankwatch.diagnosis.symptoms import INTERPRETER_SHUTDOWN, ended_by_itself
from rankwatch.model.last_moments import FailedSyscall
from rankwatch.model.messages import join, msg
from rankwatch.model.process import FileLocation
from rankwatch.model.text import duration, name_cgroup, printable, size

_LINES_AS_ERROR = 4
NOT_KILLED = msg("An OOM kill or other kill: the process failed by itself.")
_KEPT_BATCHES = msg(
    "If you keep tensors from DataLoader batches, clone() them: each one counts against this limit."
)


def explain_shortage(case: Case) -> Verdict | None:
    if not ended_by_itself(case):
        return None
    output = case.member.output
    last_words = "\n".join(output.lines[-_LINES_AS_ERROR:]) if output else ""
    error = case.raised.text if case.raised else last_words
    if syscall := failed_syscall_behind(case, error):
        verdict = _of_failed_syscall(case, syscall)
        verdict.basis = [msg("A system call failed for this reason, and then the process failed.")]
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
        msg(
            "{process} used up its CPU time limit of {duration}.",
            process=case.title,
            duration=duration(limit),
        ),
        advice=[
            msg(
                "Raise ulimit -t (LimitCPU= in a unit), or run the job on a compute node: login "
                "nodes often set this limit. It counts the time of all threads together."
            )
        ],
        basis=[msg("The kernel sent the signal when the process's CPU time reached RLIMIT_CPU.")],
        ruled_out=[msg("An OOM kill, or a signal from another process.")],
    )


def is_shared_memory(place: FileLocation) -> bool:
    return place.tmpfs_size is not None and place.path.startswith(("/dev/shm/", "/run/shm/"))


def shared_memory_full(case: Case, place: FileLocation | None) -> Verdict:
    summary = msg("{process} failed because /dev/shm is full.", process=case.title)
    if place and place.tmpfs_size:
        summary = msg(
            "{process} failed because /dev/shm, which holds {size}, is full.",
            process=case.title,
            size=size(place.tmpfs_size),
        )
    return Verdict(
        "shm_full",
        "observed",
        summary,
        advice=[
            msg(
                "Make /dev/shm (shared memory) larger (Docker: --shm-size; Kubernetes: an "
                "emptyDir with medium: Memory), or lower the DataLoader's num_workers or "
                "prefetch_factor."
            )
        ],
        ruled_out=[msg("An OOM kill: /dev/shm has its own size limit, even when RAM is free.")],
        reason="shm.no_space",
    )


def _of_failed_syscall(case: Case, syscall: FailedSyscall) -> Verdict:
    if syscall.place and is_shared_memory(syscall.place):
        return shared_memory_full(case, syscall.place)
    if syscall.resource in ("space", "quota"):
        return _disk_full(case, syscall.place, syscall.resource == "quota")
    count = f"{syscall.limit:,}" if syscall.limit else msg("all in use")
    if syscall.limit and syscall.used:
        count = msg("{used} of {limit} in use", used=f"{syscall.used:,}", limit=count)
    match syscall.resource:
        case "open_files":
            what = msg("open files: {number} (ulimit -n)", number=count)
            advice = join(
                [msg("Raise ulimit -n, and look for files that are not closed."), _KEPT_BATCHES]
            )
        case "node_files":
            what = msg("open files on the whole node (fs.file-max)")
            advice = msg("Use lsof to find what holds so many files open, or raise fs.file-max.")
        case "cgroup_tasks":
            owner = (
                name_cgroup(syscall.cgroup, case.job.pod) if syscall.cgroup else msg("its cgroup")
            )
            what = msg(
                "processes and threads: {number} (pids.max of {cgroup})", number=count, cgroup=owner
            )
            advice = msg(
                "Raise TasksMax= (Docker: --pids-limit), or start fewer threads and workers."
            )
        case "user_tasks":
            what = msg("processes and threads for its user: {number} (ulimit -u)", number=count)
            advice = msg("Raise ulimit -u, or lower OMP_NUM_THREADS and num_workers.")
        case "node_tasks":
            what = msg("processes and threads on the whole node")
            advice = msg("Compare `ps -eL | wc -l` with kernel.threads-max and kernel.pid_max.")
        case "mappings":
            what = msg("memory mappings: {number} (vm.max_map_count)", number=count)
            advice = join(
                [msg("Raise vm.max_map_count, or map fewer files at once."), _KEPT_BATCHES]
            )
        case _:
            taken, limit = size(syscall.used or 0), size(syscall.limit or 0)
            what = msg(
                "address space: it had {used} of {limit} and asked for more (ulimit -v)",
                used=taken,
                limit=limit,
            )
            advice = msg(
                "Remove ulimit -v: CUDA and threads reserve far more addresses than they use."
            )
    return _limit_reached(case, f"limit.{syscall.resource}", what, advice)


def _limit_reached(case: Case, reason: str, what: str, advice: str) -> Verdict:
    return Verdict(
        "resource_limit",
        "observed",
        # Translators: the translation of each resource can include the word for "limit".
        msg("{process} reached the limit on {resource}.", process=case.title, resource=what),
        advice=[advice],
        ruled_out=[msg("Out of memory (RAM), or a kill: the process failed by itself.")],
        reason=reason,
    )


def _disk_full(case: Case, place: FileLocation | None, quota: bool) -> Verdict:
    disk = printable(place.mount) if place else msg("the disk")
    state = (
        msg("the user's quota on {mount} is used up", mount=disk)
        if quota
        else msg("{mount} is full", mount=disk)
    )
    summary = msg("{process} could not write: {reason}.", process=case.title, reason=state)
    if place:
        summary = msg(
            "{process} could not write {path}: {reason}.",
            process=case.title,
            path=printable(place.path),
            reason=state,
        )
    return Verdict(
        "disk_full",
        "observed",
        summary,
        advice=[
            msg(
                "Free space on {mount} or write elsewhere, and keep fewer checkpoints (Trainer: "
                "save_total_limit). If df shows free space, check for free inodes with df -i.",
                mount=disk,
            )
        ],
        ruled_out=[
            msg("A bug in the code that was writing, even if the error message suggests one.")
        ],
        missing=[] if place else [msg("Which file system: the call that failed had no open file.")],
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
            verdict.missing = [
                msg("Which file system (it may be a tmpfs): only eBPF sees the failed system call.")
            ]
    elif reason == "limit.open_files":
        limit = case.member.exit and case.member.exit.file_limit
        what = (
            msg("open files: {number} (ulimit -n)", number=f"{limit:,}")
            if limit
            else msg("open files (ulimit -n)")
        )
        verdict = _limit_reached(case, reason, what, join([msg("Raise ulimit -n."), _KEPT_BATCHES]))
    elif reason == "limit.threads":
        what = msg("threads, or on the address space for their stacks")
        advice = msg(
            "Start fewer threads and workers, or raise ulimit -u or the container's pids limit."
        )
        verdict = _limit_reached(case, reason, what, advice)
    else:
        return None
    return verdict.replace(
        confidence="inferred", basis=[msg("The exception's message shows this cause.")]
    )
