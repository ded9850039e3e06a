"""Without probes, `run` shares the job's stderr. What `run` prints there is not the job's."""

import subprocess

import pytest

from support.waiting import wait_until

LINES = ["rankwatch: a line of the job", "step 7/10"]
FAILS = 'printf "%s\\n" "$@" >&2; echo; read line; exit 3'


@pytest.mark.parametrize("mode", ["w", "a"])
def test_warning_of_run_is_not_the_last_output_of_the_job(host, mode):
    log = host.folder / "log"
    with log.open(mode) as stderr:
        command = ["sh", "-c", FAILS, "sh", *LINES]
        job = host.watch(*command, tier="procfs", stdin=subprocess.PIPE, stderr=stderr)
    job.read_line()
    # Lines that are first seen well after an exit could be another's, and are left out.
    wait_until(lambda: any(row["step"] for row in host.ask("ps")), "the lines to be seen")
    job.process.stdin.close()
    root = host.report(job)["root_cause"]
    assert log.read_text().startswith("rankwatch: the procfs tier cannot see")
    assert root["output"] == LINES


def test_later_complaint_of_run_is_not_either(host):
    job = host.watch("no-such-command", tier="procfs")
    root = host.report(job)["root_cause"]
    assert "rankwatch: cannot run no-such-command" in job.stderr
    assert not root["output"]
