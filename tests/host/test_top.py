"""`rankwatch top` on a real terminal."""

import os
import re
import signal

import pytest

from support.screen import Screen
from support.waiting import wait_until

TOP = ["rankwatch", "top", "--interval", "0.1"]
LEFT_THE_SCREEN = b"\x1b[?25h\x1b[?1049l"


def start_job(host, *options, ranks=2, **settings):
    host.configure(sample_seconds=0.2)
    daemon = host.start_daemon()
    job = host.start(*host.toy_job(*options, ranks=ranks), **settings)
    return daemon, job.ready(ranks)


def row_of(pid, text):
    return next((line.split() for line in text.splitlines() if f" {pid} " in line[:16]), [])


def test_live_table_follows_a_resize_a_death_and_a_restart(host, ebpf):
    options = ["--hold", 40, "--wait-to-be-stopped"]
    daemon, pids = start_job(host, *options, ranks=4, env={"NO_TEARDOWN": "1"})
    screen = Screen(host, *TOP, env={"LINES": "24", "COLUMNS": "80"})
    shown = screen.until(lambda text: re.search(rf"{pids[3]} +running +[45]\dM", text))
    assert "page cache" in shown

    host.kill(pids[2])
    screen.expect(f"Failed: Rank 2 (pid {pids[2]})")
    screen.resize(7, 72)
    shown = screen.until(lambda text: "hidden; --once prints all" in text)
    assert (row_of(pids[2], shown)[2], row_of(pids[3], shown)) == ("failed", [])
    screen.resize(24, 80)
    screen.until(lambda text: row_of(pids[3], text))

    daemon.process.terminate()
    screen.expect("no daemon: from your store", pids[3])
    daemon.wait()
    host.start_daemon()
    screen.until(lambda text: "daemon" not in text and row_of(pids[3], text))

    screen.type("q")
    assert screen.finish() == 0
    assert screen.written.endswith(LEFT_THE_SCREEN)
    assert screen.modes == screen.first_modes


def test_each_way_out_restores_the_terminal_even_while_the_daemon_hangs(host):
    daemon = host.start_daemon("--tier", "procfs")
    screens = [Screen(host, *TOP, env={"NO_COLOR": "1"}) for _ in range(3)]
    for screen in screens:
        screen.expect("q quits")
        assert screen.modes != screen.first_modes
    daemon.process.send_signal(signal.SIGSTOP)
    screens[0].type("q")
    screens[1].type("\x03")
    os.kill(screens[2].started.pid, signal.SIGTERM)
    for screen in screens:
        assert (screen.finish(), screen.modes) == (0, screen.first_modes)
        assert screen.written.endswith(LEFT_THE_SCREEN)
        assert not re.search(rb"\x1b\[[\d;]*m", screen.written)


def test_one_frame_from_the_own_store(host):
    job = host.watch(*host.toy_job(), tier="procfs")
    pids = job.ready()

    def frame_with_the_rank():
        frame = host.run(*TOP, check=False).stdout
        return row_of(pids[1], frame) and frame

    frame = wait_until(frame_with_the_rank, "rank 1 to be listed")
    assert ("no daemon: from your store" in frame, "\x1b" in frame) == (True, False)
    rows = host.ask("top")
    assert [row["pid"] for row in rows if row["role"] == "rank"] == [pids[0], pids[1]]
    assert rows[-1]["program"] == "rank.py"

    dumb = Screen(host, *TOP, env={"TERM": "dumb", "LC_ALL": "C", "PYTHONIOENCODING": "ascii"})
    assert dumb.finish() == 0
    assert row_of(pids[1], dumb.text)
    assert b"\x1b" not in dumb.written and b"\\u" not in dumb.written


def test_nothing_to_read_and_bad_intervals(host):
    assert host.run("rankwatch", "top", check=False).returncode == 3
    for interval in ("0", "nan"):
        refused = host.run("rankwatch", "top", "--interval", interval, check=False)
        assert (refused.returncode, "from 0.1 to 3600" in refused.stderr) == (2, True)


@pytest.mark.full
def test_ctrl_z_and_fg(host):
    host.start_daemon("--tier", "procfs")
    shell = Screen(host, "bash", "--norc", "--noediting", "-i", env={"HISTFILE": ""})
    shell.type("rankwatch top\n")
    shell.expect("q quits")
    shell.type("\x1a")
    shell.expect("Stopped")
    assert LEFT_THE_SCREEN in shell.written
    shell.type("fg; exit\n")
    shell.until(lambda text: "Stopped" not in text and "q quits" in text)
    shell.type("q")
    assert shell.finish() == 0


@pytest.mark.full
def test_stall_and_heartbeats(host, ebpf):
    host.configure(stall_seconds=1.5, sample_seconds=0.2)
    host.start_daemon()
    pids = host.start(*host.toy_job("fill_pipe", program="hanging")).ready()
    screen = Screen(host, *TOP, columns=100)
    shown = screen.until(lambda text: "Stalled:" in text and "all_reduce" in row_of(pids[0], text))
    assert (row_of(pids[1], shown)[2], row_of(pids[0], shown)[2]) == ("stalled", "waiting")
    assert "blocked writing to a pipe" in " ".join(host.run("rankwatch", "bundle").stdout.split())


@pytest.mark.full
def test_figures_that_are_out_of_date_say_so(host):
    daemon = host.start_daemon("--tier", "procfs")
    screen = Screen(host, *TOP, env={"RANKWATCH_STATE_DIR": str(host.folder / "none")})
    screen.expect("q quits")
    daemon.process.kill()
    screen.expect("Not up to date: no daemon is listening")
    host.start_daemon("--tier", "procfs")
    assert "q quits" in screen.until(lambda text: "Not up to date" not in text)
