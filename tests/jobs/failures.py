"""The ways in which a rank fails by itself. Those that need room use the folder in FULL."""

import contextlib
import ctypes
import mmap
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback

from progress import report

FAULT_ADDRESS = 0xDEAD0
MIB = 1 << 20
LIBC = ctypes.CDLL(None)


def segfault():
    ctypes.string_at(FAULT_ADDRESS)


def segfault_in_thread():
    thread = threading.Thread(target=segfault)
    thread.start()
    thread.join()


def segfault_in_package():
    ctypes.CDLL(os.environ["LIBRARY"]).scale_rows(ctypes.c_void_p(8))


def execute(machine_code):
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(bytes.fromhex(machine_code))
    ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()


def illegal_instruction():
    execute("0f0b")  # ud2


def divide_by_zero():
    execute("31c9f7f1")  # xor ecx, ecx; div ecx


def diverge():
    print("giving up: the loss is NaN", flush=True)
    os._exit(1)


def exit_with_3():
    print("giving up: the data is used up", file=sys.stderr, flush=True)
    os._exit(3)


def abort():
    def check_queue():
        LIBC.prctl(15, b"queue_watchdog")  # PR_SET_NAME
        LIBC["__assert_fail"](b"queue is not empty", b"queue.c", 7, b"check")

    thread = threading.Thread(target=check_queue)
    thread.start()
    thread.join()


def kill_itself():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_error():
    raise ValueError("the batch has 7 columns, not 8")


def raise_cuda_error():
    raise RuntimeError("CUDA error: unspecified launch failure")


def run_out_of_gpu_memory():
    raise RuntimeError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity")


def log_and_go_on():
    try:
        raise_error()
    except ValueError:
        traceback.print_exc()
    report("survived")


def log_and_give_up():
    log_and_go_on()
    sys.exit(1)


def log_go_on_and_exit():
    log_and_go_on()
    time.sleep(0.3)  # what is tested is the length of this pause
    print("step 12 done", file=sys.stderr)
    sys.exit(1)


def raise_in_thread():
    thread = threading.Thread(target=raise_error)
    thread.start()
    thread.join()
    report("survived")


def touch_mapped(folder, size, cut=False):
    with open(f"{folder}/mapped.bin", "w+b") as file:
        file.truncate(size)
        mapped = mmap.mmap(file.fileno(), size)
        if cut:
            file.truncate(0)
        mapped[:] = bytes(size)


def touch_truncated_file():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        touch_mapped(folder, MIB, cut=True)


def touch_full_folder():
    touch_mapped(os.environ["FULL"], 16 * MIB)


def write_to_full_folder():
    with open(f"{os.environ['FULL']}/model.pt", "wb") as file:
        file.write(bytes(16 * MIB))


def torch_save_to_full_folder():
    import torch

    torch.save(torch.zeros(4 * MIB), f"{os.environ['FULL']}/model.pt")


def survive_full_folder_and_raise():
    with contextlib.suppress(OSError):
        write_to_full_folder()
    raise_error()


def lower_limit(kind, soft, hard=None):
    resource.setrlimit(kind, (soft, hard or resource.getrlimit(kind)[1]))


def open_too_many_files():
    lower_limit(resource.RLIMIT_NOFILE, 100)
    files = []
    try:
        while True:
            files.append(os.open(os.devnull, os.O_RDONLY))
    finally:
        os.close(files[-1])


def start_too_many_threads():
    while True:
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def start_too_many_processes():
    lower_limit(resource.RLIMIT_NPROC, 30)
    while True:
        subprocess.Popen(["cat"], stdin=subprocess.PIPE)


def map_too_often():
    mappings = []
    try:
        while True:
            mappings.append(mmap.mmap(-1, mmap.PAGESIZE))
    finally:
        mappings.clear()


def exceed_address_space():
    lower_limit(resource.RLIMIT_AS, 64 << 30)
    mmap.mmap(-1, 65 << 30)


def exceed_cpu_time(hard=False):
    limit = int(time.process_time()) + 1
    lower_limit(resource.RLIMIT_CPU, limit, limit if hard else None)
    while True:
        pass


def exceed_hard_cpu_time():
    exceed_cpu_time(hard=True)


def touch_poisoned_page():
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    page[0] = 1
    page.madvise(mmap.MADV_HWPOISON)
    page[0] = 2
