"""Real accelerate, Trainer and DataLoader; and faults in an installed package."""

import os
import signal
import subprocess
import sys

import pytest

from support.catalogue import small_tmpfs
from support.machine import Host, free_port
from support.reports import assert_follows_root, functions, one_screen, rank, root_cause

pytestmark = pytest.mark.usefixtures("ebpf")
SOURCE = """
static __attribute__((noinline)) void scale(float *row) { *row = 2; }
void scale_rows(float *rows) { scale(rows); }
"""


def install_package(folder, *flags):
    packages = folder / "site-packages"
    (packages / "fastops").mkdir(parents=True)
    for name, files in {
        "fast_ops-1.2.3": "fastops/_C.so",
        "fastops_docs-9": "fastops/a.md",
    }.items():
        (packages / f"{name}.dist-info").mkdir()
        (packages / f"{name}.dist-info/RECORD").write_text(f"{files},,\n")
    library = packages / "fastops/_C.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", *flags, "-xc", "-", "-o", library],
        input=SOURCE.encode(),
        check=True,
    )
    return library


@pytest.mark.full
def test_crash_under_accelerate(host):
    library = install_package(host.folder)
    launch = "accelerate launch --multi_gpu --num_processes 2 --num_machines 1"
    job = host.watch(
        *launch.split(),
        "--main_process_port",
        free_port(),
        host.jobs / "rank.py",
        "segfault_in_package",
        env={"LIBRARY": str(library)},
    )
    pids = job.ready()
    os.kill(pids[1], signal.SIGUSR1)
    report = host.report(job)
    root = root_cause(report, "segfault", pids[1])
    offset = root["fault"].pop("offset")
    assert root["fault"] == {
        "address": 8, "code": "SEGV_MAPERR", "access": "write", "file": None,
        "module": str(library), "symbol": "scale", "package": "fast_ops", "version": "1.2.3",
    }  # fmt: skip
    assert host.run("addr2line", "-fe", library, hex(offset)).stdout.split()[0] == "scale"
    assert (report["job"]["launcher"], functions(root)[0]) == ("accelerate", "segfault_in_package")
    assert_follows_root(report, rank(report, 0))
    assert "Check that fast_ops 1.2.3 was built" in one_screen(host)


def test_stripped_function_is_not_given_its_neighbours_name(host):
    library = install_package(host.folder, "-s")
    command = [*host.job("rank"), "segfault_in_package", "--steps", 1]
    fault = host.report(host.watch(*command, env={"LIBRARY": str(library)}))["root_cause"]["fault"]
    assert (fault["module"], fault["symbol"], fault["package"]) == (str(library), None, "fast_ops")


@pytest.mark.full
def test_fault_inside_torch(host):
    script = (
        "import torch; torch._C._construct_storage_from_data_pointer(8, torch.device('cpu'), 64)[0]"
    )
    fault = host.report(host.watch("python", "-c", script))["root_cause"]["fault"]
    assert (fault["address"], fault["package"]) == (8, "torch")
    assert fault["version"].startswith("2.13.0")
    assert "::" in fault["symbol"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    subprocess.run(
        [sys.executable, Host.jobs / "finetune.py", "make", folder, "1", "8"], check=True
    )
    return folder


@pytest.mark.parametrize(
    ("phase", "frame", "step"),
    [
        ("loading", "from_pretrained", None),
        ("evaluating", "evaluation_loop", {"number": 10, "total": 20}),
    ],
)
@pytest.mark.full
def test_phase_of_trainer(host, model, phase, frame, step):
    job = host.watch(*host.job("finetune"), model, phase)
    os.kill(job.ready(1)[-1], signal.SIGKILL)
    root = host.report(job)["root_cause"]
    assert (root["phase"]["name"], functions(root)[root["phase"]["frame"]]) == (phase, frame)
    assert root["step"] == step
    answer = one_screen(host)
    assert f"Stack {phase}: " in answer
    assert frame in answer and "finetune.py:" in answer
    assert "_inner_" not in answer  # _inner_training_loop, even if it is clipped


@pytest.mark.full
def test_exception_in_a_data_worker_has_the_datasets_line(host):
    root = host.report(host.watch(*host.job("loader"), "raise"))["root_cause"]
    message = "'label' (in DataLoader worker process 0)"
    assert root["exception"] == {"type": "KeyError", "message": message}
    assert (functions(root)[0], root["phase"]["name"]) == ("__getitem__", "fetching data")


def test_killed_data_worker(host):
    job = host.watch(*host.job("loader"), "wait")
    worker = job.expect("ready")[-1]["worker"]
    os.kill(worker, signal.SIGKILL)
    report = host.report(job)
    # It can still be inside the call that said it was ready.
    assert "__getitem__" in functions(root_cause(report, "killed_by_process", worker))[:2]
    assert rank(report, 0)["cause"] == "worker_lost"


@pytest.mark.full
def test_data_workers_fill_shared_memory(host):
    report = host.report(host.watch(*small_tmpfs("/dev/shm")(host), *host.job("loader"), "large"))
    assert (report["root_cause"]["cause"], report["root_cause"]["confidence"]) == (
        "shm_full",
        "observed",
    )
    assert "which holds 4 MiB" in report["root_cause"]["summary"]
