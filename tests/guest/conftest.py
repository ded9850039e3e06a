import os
import re
import shutil
import tempfile

import pytest

from support.gpus import build_fake_nvml, nccl_library
from support.guest import EmulatorFault, Guest
from support.guest_image import base_image, checkout_disk, torch_disk
from support.requirements import unavailable
from support.suites import KERNELS, kernel_of, suite_of

TOOLS = ["qemu-system-x86_64", "mmdebstrap", "mke2fs", "ssh", "setpriv"]
WORTH_REPEATING = [EmulatorFault.__name__]


def pytest_collection_modifyitems(items):
    for item in items:
        if "guest" in item.fixturenames:
            item.add_marker(pytest.mark.guest)
            item.add_marker(pytest.mark.flaky(reruns=2, only_rerun=WORTH_REPEATING))
            is_slow = item.get_closest_marker("slow") or item.get_closest_marker("torch")
            item.add_marker(pytest.mark.timeout(900 if is_slow else 240, func_only=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Only a fault of the emulator gets a test repeated."""
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:
        guest = item.funcargs.get("guest")
        if guest and guest.met_emulator_fault():
            raise EmulatorFault from error
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    guest = (item.funcargs or {}).get("guest")
    try:
        return (yield)
    except Exception:
        if not guest or not guest.met_emulator_fault():
            raise


@pytest.fixture(scope="session")
def disks(request, tmp_path_factory):
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        unavailable(f"the guest needs {', '.join(missing)}")
    if os.geteuid() != 0:
        unavailable("building the guest needs root")
    wheel = request.getfixturevalue("wheel")
    folder = tmp_path_factory.mktemp("guest")
    disks = [checkout_disk(wheel, folder, [nccl_library(), build_fake_nvml(folder)])]
    if any(
        kernel_of(item) and suite_of(item) not in ("ci", "slow-ranks")
        for item in request.session.items
    ):
        disks.append(torch_disk())
    return base_image(), disks


@pytest.fixture(scope="session", params=KERNELS)
def guest(request, disks):
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as folder:
        machine = Guest(*disks, request.param, folder)
        try:
            machine.start_afresh()
            yield machine
        finally:
            machine.stop()


@pytest.fixture(autouse=True)
def daemon_log_is_clean(guest):
    """Whatever a test did, the service has logged no error and has not crashed."""
    if guest.met_emulator_fault() or not guest.responds():
        guest.start_afresh()
    yield
    assert guest.responds(), "the guest died or hung:\n" + "".join(guest.console[-100:])
    # What a failed test leaves running must not fail the next.
    guest.run("pkill", "-KILL", "-f", f"{guest.jobs}/", check=False)
    log = guest.new_service_log()
    trouble = "Traceback|cannot (place|remove|lock|write)|Failed with|Watchdog"
    assert not re.search(trouble, log), log
