"""Errors of packages that are missing, or were built for something else."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "install.built_for_other_torch",
        ["undefined symbol: _z"],
        example="ImportError: /venv/flash_attn_2_cuda.cpython-311-x86_64-linux-gnu.so: undefined "
        "symbol: _ZN3c104cuda9SetDeviceEi",
        near_miss="ImportError: /venv/libx.so: undefined symbol: "
        "_ZN6google8protobuf7Message5ClearEv",
        pattern=r"undefined symbol: _ZNK?(?:2at|3c10|4c10d|5torch|6caffe2)",
        advice=msg(
            "That extension was built for another version of PyTorch. Install its build for your "
            "torch and CUDA, or build it again: pip install --force-reinstall --no-deps "
            "--no-build-isolation --no-cache-dir."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "install.other_cuda_library",
        ["undefined symbol: "],
        example="ImportError: /venv/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommRegister",
        near_miss="ImportError: /venv/torch/lib/libtorch_cpu.so: undefined symbol: "
        "iJIT_NotifyEvent",
        pattern=r"undefined symbol: (?:nccl|__nvJitLink|cublas|cudnn|cuda[A-Z])",
        advice=msg(
            "The wrong version of NCCL or of a CUDA library was loaded. Remove other copies from "
            "LD_LIBRARY_PATH and LD_PRELOAD, or reinstall the nvidia-* packages that torch "
            "requires."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "install.undefined_symbol",
        ["undefined symbol: "],
        example="ImportError: /venv/torch/lib/libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent",
        near_miss="NameError: name 'symbol' is not defined",
        advice=msg(
            "The library was built for another version of one of its dependencies. Run `ldd` on "
            "it to see which copies are loaded. Check LD_LIBRARY_PATH, and install compatible "
            "versions."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "install.torchvision_mismatch",
        ["operator torchvision::nms does not exist", "couldn't load custom c++ ops"],
        example="RuntimeError: operator torchvision::nms does not exist",
        near_miss="RuntimeError: operator mylib::fused_add does not exist",
        advice=msg(
            "torchvision was built for another torch. Install the two together, from the same "
            "index and for the same CUDA."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "install.numpy_abi",
        [
            "numpy.dtype size changed",
            "compiled using numpy 1.x",
            "multiarray failed to import",
            "_array_api not found",
            "runtimeerror: numpy is not available",
        ],
        example="ValueError: numpy.dtype size changed, may indicate binary incompatibility. "
        "Expected 96 from C header, got 88 from PyObject",
        near_miss="TypeError: can't convert np.ndarray of type numpy.object_.",
        advice=msg(
            "A package was built for another version of NumPy than the one that is installed. "
            "Upgrade the package that the traceback names, or, if it was built for NumPy 1, "
            "install 'numpy<2'."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "install.old_libstdcxx",
        ["version `glibcxx_", "version `cxxabi_"],
        example="ImportError: /lib/x86_64-linux-gnu/libstdc++.so.6: version `GLIBCXX_3.4.32' not "
        "found (required by /venv/x.so)",
        near_miss="ImportError: /lib/x86_64-linux-gnu/libc.so.6: version `GLIBC_2.32' not found "
        "(required by /venv/x.so)",
        advice=msg(
            "The libstdc++ that was loaded is older than the package needs. Install a newer one "
            "(conda: libstdcxx-ng), and put its folder first in LD_LIBRARY_PATH."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "install.old_glibc",
        ["version `glibc_"],
        example="ImportError: /lib/x86_64-linux-gnu/libc.so.6: version `GLIBC_2.32' not found "
        "(required by /venv/x.so)",
        near_miss="ImportError: /lib/x86_64-linux-gnu/libstdc++.so.6: version `GLIBCXX_3.4.32' "
        "not found (required by /venv/x.so)",
        advice=msg(
            "The package was built for a newer glibc than this system has. Use an older build of "
            "it, build it on this system, or run in a newer container image."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "install.no_opengl",
        ["libgl.so.1: cannot open shared object"],
        example="ImportError: libGL.so.1: cannot open shared object file: No such file or "
        "directory",
        near_miss="ImportError: libEGL.so.1: cannot open shared object file: No such file or "
        "directory",
        advice=msg(
            "The system has no OpenGL library, which OpenCV needs. Install opencv-python-headless "
            "in place of opencv-python, or the system's package libgl1."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "install.library_missing",
        ["cannot open shared object file: no such file"],
        example="ImportError: libaio.so.1: cannot open shared object file: No such file or "
        "directory",
        near_miss="ImportError: libgomp.so.1: cannot open shared object file: Permission denied",
        advice=msg(
            "That library was not found. If a build failed earlier, fix that first. Otherwise "
            "install the library where the ranks run, or add its folder to LD_LIBRARY_PATH."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "install.name_not_found",
        ["importerror: cannot import name"],
        example="ImportError: cannot import name 'AdamW' from 'transformers' "
        "(/venv/lib/python3.11/site-packages/transformers/__init__.py)",
        near_miss="ImportError: cannot import name 'Net' from partially initialized module "
        "'model' (most likely due to a circular import)",
        pattern=r"ImportError: cannot import name '\w+' from '[\w.]+' \(\S*-packages/",
        advice=msg(
            "The installed version of that package does not have that name. Install the version "
            "that the importing code was written for; `pip check` shows conflicts."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "install.no_ninja",
        ["ninja is required to load c++ extensions"],
        example="RuntimeError: Ninja is required to load C++ extensions (pip install ninja to get "
        "it)",
        near_miss="ninja: no work to do.",
        advice=msg(
            "Run `pip install ninja`, and check that the environment's bin folder is in the PATH "
            "of the ranks."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "install.no_python_headers",
        ["python.h: no such file"],
        example="main.c:5:10: fatal error: Python.h: No such file or directory",
        near_miss="main.c:1:10: fatal error: cuda.h: No such file or directory",
        advice=msg(
            "Code that is built while the job runs needs Python's headers. Install them for this "
            "version of Python (Debian and Ubuntu: python3-dev)."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "install.extension_failed",
        ["error building extension '"],
        example="RuntimeError: Error building extension 'fused_adam'",
        near_miss="Building extension module fused_adam...",
        advice=msg(
            "An extension failed to compile: read the compiler's first error. Check that nvcc "
            "matches torch.version.cuda and supports your gcc. Then delete the extension's folder "
            "in ~/.cache/torch_extensions."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
]
