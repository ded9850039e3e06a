"""Errors of something that ran out: disk space, /dev/shm, file descriptors, threads, addresses."""

from rankwatch.diagnosis.known_errors.network import nccl_error
from rankwatch.diagnosis.known_errors.row import KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

_NO_SPACE_KEYWORDS = ["no space left", "os error 28", "enospc"]
_NO_SPACE = r"(?:No space left|os error 28\b|ENOSPC)"
_IN_SHARED_MEMORY = r"(?:</torch_|shared memory|/dev/shm)"
_CHECK_THE_DISK = msg("Check df and your quota where the job writes, and keep fewer checkpoints.")
_ALLOCATION_REFUSED = msg(
    "One allocation of host memory failed. Check the requested size, ulimit -v and "
    "vm.max_map_count."
)

ROWS = [
    KnownError(
        "shm.nccl_segment",
        ["error while creating shared memory segment"],
        example=nccl_error(
            "Error while creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888)"
        ),
        near_miss=nccl_error(
            "Error while attaching to shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888)"
        ),
        # Newer releases add errno, which posix_fallocate does not set.
        pattern=r"Error while creating shared memory segment \S+ \(size \d+\)"
        r"(?:, error: (?:No space|Success)|[^,]|$)",
        cause="shm_full",
        summary=msg(
            "could not create NCCL's shared memory in /dev/shm, which is most likely full."
        ),
        advice=msg(
            "Enlarge /dev/shm: docker run --shm-size=8g, or in Kubernetes an emptyDir with "
            "medium: Memory. NCCL_SHM_DISABLE=1 avoids /dev/shm, but is slower."
        ),
        in_chain=True,
        follows=["space"],
    ),
    KnownError(
        "shm.no_space",
        _NO_SPACE_KEYWORDS,
        example="RuntimeError: unable to write to file </torch_4250_1_0>: No space left on device "
        "(28)",
        near_miss="OSError: [Errno 28] No space left on device: '/data/out.pt'",
        pattern=rf"{_IN_SHARED_MEMORY}.{{0,200}}{_NO_SPACE}|{_NO_SPACE}.{{0,200}}/dev/shm",
        cause="shm_full",
        summary=msg("ran out of shared memory."),
        advice=msg(
            "Enlarge /dev/shm (docker run --shm-size), or lower num_workers and prefetch_factor."
        ),
        in_chain=True,
        follows=["space"],
    ),
    KnownError(
        "disk.no_space",
        _NO_SPACE_KEYWORDS,
        example="safetensors_rust.SafetensorError: Error while serializing: I/O error: os error 28",
        near_miss="Exception: No such file or directory (os error 2)",
        pattern=_NO_SPACE,
        cause="disk_full",
        summary=msg("ran out of disk space."),
        advice=_CHECK_THE_DISK,
        in_chain=True,
        follows=["space", "quota"],
    ),
    KnownError(
        "disk.quota",
        ["quota exceeded", "os error 122"],
        example="OSError: [Errno 122] Disk quota exceeded",
        near_miss="RuntimeError: 429 Quota exceeded for requests per minute",
        # A web service has quotas too.
        pattern=r"(?i:Dis[ck] quota exceeded)|Errno 122\] Quota exceeded|os error 122\b",
        cause="disk_full",
        summary=msg("ran out of disk space."),
        advice=_CHECK_THE_DISK,
        in_chain=True,
        follows=["space", "quota"],
    ),
    KnownError(
        "limit.open_files",
        ["too many open files", "received 0 items of ancdata"],
        example="RuntimeError: received 0 items of ancdata",
        near_miss="ValueError: too many values to unpack (expected 2)",
        cause="resource_limit",
        summary=msg("reached a limit on open files."),
        advice=msg(
            "Raise ulimit -n, or call torch.multiprocessing.set_sharing_strategy('file_system')."
        ),
        in_chain=True,
        follows=["open_files", "node_files"],
    ),
    KnownError(
        "limit.threads",
        ["can't start new thread", "thread creation failed", "pthread_create", "unavailable"],
        example="RuntimeError: can't start new thread",
        near_miss="ImportError: libx.so: undefined symbol: pthread_create",
        # A linker's error names the function too.
        pattern=r"can't start new thread|[Tt]hread creation failed|pthread_create\W{0,4} failed"
        r"|^Resource temporarily unavailable$",  # all that std::thread says
        cause="resource_limit",
        summary=msg("reached a limit and could not start a thread."),
        advice=msg("Raise ulimit -u or the cgroup's pids.max, or start fewer workers and threads."),
        in_chain=True,
        follows=["cgroup_tasks", "user_tasks", "node_tasks", "mappings", "address_space"],
    ),
    KnownError(
        "memory.tensor_refused",
        ["defaultcpuallocator"],
        example="RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: "
        "can't allocate memory: you tried to allocate 4000000000000 bytes.",
        near_miss="RuntimeError: CUDACachingAllocator: invalid device pointer",
        advice=_ALLOCATION_REFUSED,
    ),
    KnownError(
        "memory.refused",
        ["memoryerror", "cannot allocate memory"],
        example="OSError: [Errno 12] Cannot allocate memory",
        near_miss="torch.OutOfMemoryError: XPU out of memory.",
        pattern=r"^MemoryError|Cannot allocate memory",
        in_chain=True,  # torch.save then fails as it does on a full disk
        advice=_ALLOCATION_REFUSED,
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "file.save_failed",
        ["unexpected pos", "pytorchstreamwriter failed writing"],
        example="RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 64 vs 0",
        near_miss="TypeError: step() got an unexpected positional argument",
        pattern=r"unexpected pos \d+ vs \d+|PytorchStreamWriter failed writing",
        unless=["keyboardinterrupt"],
        cause="disk_full",
        summary=msg("could not save a file, most likely because the disk is full."),
        advice=msg(
            "Check df and your quota where the job writes, and keep fewer checkpoints. torch.save "
            "gives this error when a write fails."
        ),
        in_chain=True,
        follows=["space", "quota"],
    ),
    KnownError(
        "file.too_large",
        ["file too large"],
        example="OSError: [Errno 27] File too large",
        near_miss="OSError: [Errno 36] File name too long",
        advice=msg("A file reached the size limit: raise ulimit -f."),
        avoid_node=NODE_UNKNOWN,
    ),
]
