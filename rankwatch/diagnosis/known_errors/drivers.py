"""Errors of a driver or a toolkit that is missing, or does not fit the program."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "driver.too_old",
        ["driver on your system is too old", "driver version is insufficient"],
        example="RuntimeError: The NVIDIA driver on your system is too old (found version 11040).",
        near_miss="RuntimeError: Found GPU0 Tesla K80 which is of cuda capability 3.7. PyTorch no "
        "longer supports this GPU because it is too old.",
        advice=msg(
            "PyTorch or a library was built for a newer CUDA than the driver supports. Compare "
            "torch.version.cuda with the version that nvidia-smi shows. Install a build for that "
            "version, or update the driver."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "driver.no_gpu",
        [
            "no cuda gpus are available",
            "no cuda-capable device is detected",
            "only supported with gpus, no gpus found",
        ],
        example="RuntimeError: No CUDA GPUs are available",
        near_miss="GPU available: True (cuda), used: True",
        advice=msg(
            "The process sees no GPU. Run nvidia-smi where the job runs, and check "
            "CUDA_VISIBLE_DEVICES and that the job asked for GPUs (docker run --gpus; Slurm: "
            "--gres=gpu:N)."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "driver.missing",
        [
            "found no nvidia driver",
            "libcuda.so.1: cannot open shared object",
            "libcuda.so cannot found",
        ],
        example="RuntimeError: Found no NVIDIA driver on your system.",
        near_miss="ImportError: libcudart.so.12: cannot open shared object file: No such file or "
        "directory",
        advice=msg(
            "The NVIDIA driver's library was not found. Check that this is a GPU node where "
            "nvidia-smi works, and that a container is started with its GPUs (docker run --gpus "
            "all; apptainer --nv)."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "driver.cpu_build",
        ["torch not compiled with cuda enabled"],
        example="AssertionError: Torch not compiled with CUDA enabled",
        near_miss="AssertionError: Torch not compiled with XPU enabled",
        advice=msg(
            "This is a build of PyTorch without CUDA. Install a CUDA build into the environment "
            "that the ranks run in: torch.version.cuda must not be None."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "driver.library_mismatch",
        [
            "driver/library version mismatch",
            "nvml/rm version mismatch",
            "unsupported display driver / cuda driver combination",
            "forward compatibility was attempted",
        ],
        example="Failed to initialize NVML: Driver/library version mismatch",
        near_miss="RuntimeError: Version mismatch: The cluster was started with: Ray: 2.40.0",
        advice=msg(
            "The driver's libraries do not match its kernel module. If the driver was updated, "
            "reboot the node. In a container, remove cuda/compat from LD_LIBRARY_PATH."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "driver.fabric_manager",
        ["system not yet initialized"],
        example="RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not "
        "yet initialized",
        near_miss="RuntimeError: CUDA error: initialization error",
        advice=msg(
            "On a node with NVSwitch, CUDA needs the Fabric Manager. Check `systemctl status "
            "nvidia-fabricmanager` on the host: it must be running, with the same version as the "
            "driver."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "driver.unsupported_ptx",
        ["ptx was compiled with an unsupported toolchain"],
        example="RuntimeError: CUDA error: the provided PTX was compiled with an unsupported "
        "toolchain.",
        near_miss="RuntimeError: CUDA error: a PTX JIT compilation failed",
        advice=msg(
            "A GPU kernel was built with a newer CUDA than the driver supports. Update the "
            "driver, or install or build that package for the CUDA version that nvidia-smi shows."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "toolkit.missing",
        [
            "cuda_home environment variable is not set",
            "cuda_home does not exist",
            "nvcc: not found",
            "nvcc: command not found",
            "nvcc: no such file",
        ],
        example="OSError: CUDA_HOME environment variable is not set. Please set it to your CUDA "
        "install root.",
        near_miss="No CUDA runtime is found, using CUDA_HOME='/usr/local/cuda'",
        advice=msg(
            "Building a GPU extension needs the CUDA toolkit, which does not come with PyTorch. "
            "Install or load one that matches torch.version.cuda, and set CUDA_HOME to the folder "
            "that contains bin/nvcc."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "toolkit.version_mismatch",
        [
            "mismatches the version that was used to compile",
            "does not match the version torch was compiled with",
        ],
        example="RuntimeError: The detected CUDA version (11.8) mismatches the version that was "
        "used to compile PyTorch (12.4).",
        near_miss="Installed CUDA version 12.2 does not match the version torch was compiled with "
        "12.1 but since the APIs are compatible, accepting this combination",
        unless=["detected `ds_skip_cuda_check=1`", "apis are compatible"],
        advice=msg(
            "The CUDA toolkit is not the one that PyTorch was built with. Set CUDA_HOME to a "
            "toolkit whose `nvcc --version` matches torch.version.cuda, or install the PyTorch "
            "that matches the toolkit."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "toolkit.unknown_gpu",
        ["unsupported gpu architecture '"],
        example="nvcc fatal   : Unsupported gpu architecture 'compute_120'",
        near_miss="nvcc warning : Support for offline compilation for architectures prior to "
        "sm_75 will be removed",
        advice=msg(
            "This CUDA toolkit does not support that GPU architecture. Set CUDA_HOME to a toolkit "
            "that does, or list only supported architectures in TORCH_CUDA_ARCH_LIST."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "toolkit.library_missing",
        ["cannot open shared object file"],
        example="ImportError: libcudart.so.11.0: cannot open shared object file: No such file or "
        "directory",
        near_miss="ImportError: libcurl.so.4: cannot open shared object file: No such file or "
        "directory",
        pattern=r"lib(?:cu(?:dart|dnn|blas|sparse|solver|fft|rand|pti|file)|nccl|nv(?:rtc|JitLink"
        r"|shmem))\w*\.so[.\d]*: cannot open shared object file",
        advice=msg(
            "A CUDA library of that version was not found. Install the build of the package that "
            "matches torch.version.cuda. If the library is installed, add its folder to "
            "LD_LIBRARY_PATH."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
]
