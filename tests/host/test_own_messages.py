"""Without probes, `run` shares the job's stderr. What `run` prints there is not the job's."""

import pytest

FAILS = "echo 'rankwatch: a line of the job' >&2; exit 3"


@pytest.mark.parametrize("mode", ["w", "a"])
def test_warning_of_run_is_not_the_last_output_of_the_job(host, mode):
    log = host.folder / "log"
    with log.open(mode) as stderr:
        job = host.watch("sh", "-c", FAILS, tier="procfs", stderr=stderr)
    root = host.report(job)["root_cause"]
    assert log.read_text().startswith("rankwatch: the procfs tier cannot see")
    assert root["output"] == ["rankwatch: a line of the job"]


def test_later_complaint_of_run_is_not_either(host):
    job = host.watch("no-such-command", tier="procfs")
    root = host.report(job)["root_cause"]
    assert "rankwatch: cannot run no-such-command" in job.stderr
    assert not root["output"]
