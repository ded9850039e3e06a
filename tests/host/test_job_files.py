"""A job's files never make root open, read or wait for what the job's user could not."""

import ctypes
import os
import select
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rankwatch.model.process import FileLocation
from rankwatch.sources import proc
from rankwatch.sources.helper import bounded_output
from rankwatch.sources.job_files import Rights, acting_as, open_file, rights_of
from rankwatch.sources.memory.holders import files_made, shared_memory_device
from rankwatch.sources.native_code import name_code
from rankwatch.sources.python import py_spy
from rankwatch.sources.rank_state import holder_of, look_at
from support.reports import root_cause
from support.users import ALICE, BOB, PYTHON, as_user, let_users_in
from support.waiting import wait_until

READ_OR_OPENED = 0x1 | 0x20
AS_ALICE = Rights(ALICE, ALICE, ())


@pytest.fixture
def shared(host):
    return let_users_in(host)


@pytest.fixture
def closed(host):
    """A folder of root's."""
    (host.folder / "closed").mkdir(mode=0o700)
    return host.folder / "closed"


@pytest.fixture
def was_opened(closed):
    """Call it once to begin."""
    libc = ctypes.CDLL(None)
    events = libc.inotify_init1(os.O_CLOEXEC)

    def ask():
        assert libc.inotify_add_watch(events, bytes(closed), READ_OR_OPENED) > 0
        return bool(select.select([events], [], [], 0)[0])

    yield ask
    os.close(events)


def build_library(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    source = b"void crash(void) { *(volatile int *)8 = 1; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=source, check=True)
    return path


def place_of_crash(library):
    listed = subprocess.run(["nm", library], capture_output=True, text=True).stdout
    (offset,) = [int(each.split()[0], 16) for each in listed.splitlines() if " T crash" in each]
    return FileLocation(str(library), "/", offset, inode=library.stat().st_ino)


def waiting(host, *before):
    started = host.start(*before, "sh", "-c", "echo; exec cat", stdin=subprocess.PIPE)
    started.read_line()
    return started.pid


@pytest.mark.usefixtures("ebpf")
def test_links_pipes_devices_and_huge_files_of_a_real_job(host, shared, closed, was_opened):
    build_library(shared / "site-packages/victim/lib.so")
    (shared / "site-packages").chmod(0o777)
    (closed / "bait").write_text("victim/lib.so,,\n")
    was_opened()
    host.start_daemon()
    command = [PYTHON, host.jobs / "baiting.py", shared, closed / "bait"]
    job = host.start(*as_user(ALICE), "env", "RANK=0", "WORLD_SIZE=2", *command)
    (pid,) = job.ready(1).values()
    assert host.ask("stacks", pid)[0]["user"] == str(ALICE)
    host.kill(pid, signal.SIGUSR1)
    report = host.await_report(pid, lambda each: each["findings"][0]["fault"]["package"])
    fault = root_cause(report, "segfault", pid)["fault"]
    assert (fault["symbol"], fault["package"]) == ("crash", "honest")
    assert not was_opened()


def test_library_is_read_only_if_its_user_could(host, shared, closed):
    public, private = build_library(shared / "a.so"), build_library(closed / "a.so")
    assert name_code(place_of_crash(public), ALICE, []).symbol == "crash"
    assert name_code(place_of_crash(private), ALICE, []) is None
    assert name_code(place_of_crash(private), 0, []).symbol == "crash"

    os.chown(public, 0, BOB)
    public.chmod(0o640)
    assert name_code(place_of_crash(public), ALICE, []) is None
    in_bobs_group = [each.replace("--clear-groups", f"--groups={BOB}") for each in as_user(ALICE)]
    relative = waiting(host, *in_bobs_group)
    assert name_code(place_of_crash(public), ALICE, [relative]).symbol == "crash"


def test_no_link_is_followed_even_to_what_all_may_read(shared, closed):
    """Through /proc, one leads past closed folders to whatever the daemon has open."""
    (closed / "file").touch(0o644)
    with open(closed / "file") as file:
        (shared / "link").symlink_to(f"/proc/self/fd/{file.fileno()}")
        assert open_file(os.getpid(), str(shared / "link"), AS_ALICE) is None
    (shared / "file").touch(0o644)
    (shared / "here").symlink_to(shared)
    assert open_file(os.getpid(), f"{shared}/here/file", AS_ALICE) is None
    assert open_file(os.getpid(), f"{shared}/../shared/file", AS_ALICE) is None
    os.close(open_file(os.getpid(), f"{shared}/file", AS_ALICE))


def test_mounts_of_a_jobs_own_namespace_open_nothing_for_it(host, shared, closed, was_opened):
    (closed / "file").write_text("data")
    os.chown(closed / "file", ALICE, ALICE)
    (closed / "secret").touch(0o600)
    (shared / "innocent").touch()
    mounts = (
        f"mount --bind {closed}/secret {shared}/innocent; mount -t tmpfs none /dev;"
        f'ln -s {closed} /dev/shm; exec "$@"'
    )
    pid = waiting(host, "unshare", "--mount", "sh", "-ec", mounts, "sh", *as_user(ALICE))
    was_opened()
    assert open_file(pid, f"{shared}/innocent", rights_of(pid)) is None
    assert shared_memory_device(pid) is None
    assert files_made(ALICE, 0, closed.stat().st_dev, [pid]) == []
    assert not was_opened()


def test_lock_in_a_closed_folder_is_not_looked_up(host, shared, closed):
    alice = waiting(host, *as_user(ALICE))
    holders = {each: waiting(host, "flock", each / "lock") for each in (shared, closed)}
    assert holder_of(f"{shared}/lock", alice) == holders[shared]
    assert holder_of(f"{closed}/lock", alice) is None


@pytest.mark.parametrize("closes_itself", [False, True])
def test_memory_of_a_non_dumpable_process_is_not_read(host, shared, closes_itself):
    os.mkfifo(shared / "fifo")
    script = (
        f"import ctypes; ctypes.CDLL(None).prctl(4, {int(not closes_itself)}, 0, 0, 0)\n"
        f"print(flush=True); open('{shared}/fifo')"
    )
    job = host.start(*as_user(ALICE), PYTHON, "-c", script)
    job.read_line()
    key = proc.stat(job.pid).key

    def wait_on_a_pipe():
        wait = look_at(key, []).wait
        return wait and wait.kind == "pipe" and wait

    wait = wait_until(wait_on_a_pipe, "the job to block on its pipe")
    assert wait.target == (None if closes_itself else f"{shared}/fifo")
    assert bool(py_spy.sample_stacks(key)) != closes_itself


@pytest.mark.usefixtures("shared")
def test_py_spy_runs_as_the_user_and_out_of_their_reach():
    files = ["/proc/self/status", "/proc/self/oom_score_adj"]
    command = py_spy._run_with(Rights(ALICE, ALICE, (BOB,)), ["/bin/cat", *files])
    status = bounded_output(command, 10, 1 << 16)
    assert proc.field(status, b"Uid") == proc.field(status, b"Gid") == [b"%d" % ALICE] * 4
    assert proc.field(status, b"Groups") == [b"%d" % BOB]
    assert int(proc.field(status, b"CapPrm")[0], 16) == 1 << 19
    assert status.endswith(b"\n1000\n")


def test_helper_that_floods_or_hangs_is_given_up():
    assert bounded_output(["yes"], 10, 1 << 20) is None
    assert bounded_output(["sleep", "600"], 0.01, 1 << 20) is None


@pytest.mark.usefixtures("shared")
def test_rights_are_lent_to_one_thread_and_taken_back(closed):
    lent, checked = threading.Event(), threading.Event()

    def borrow():
        with pytest.raises(PermissionError), acting_as(AS_ALICE):
            lent.set()
            checked.wait()
            os.listdir(closed)
        return os.listdir(closed), os.getgroups()

    with ThreadPoolExecutor() as threads:
        borrowing = threads.submit(borrow)
        lent.wait()
        try:
            assert os.listdir(closed) == []
        finally:
            checked.set()
        assert borrowing.result() == ([], os.getgroups())
