"""Each way of seeing system calls gives the same evidence."""

import pytest

from support.catalogue import CATALOGUE
from support.reports import one_screen, root_cause

DROP_IN = "/run/systemd/system/rankwatch.service.d/calls.conf"
RESTART = "systemctl daemon-reload; systemctl restart rankwatch"
FROM_CALLS = [
    each
    for each in CATALOGUE
    if each.cause in ("disk_full", "resource_limit")
    or each.options in ("raise_error", "abort", "write_to_full_folder")
]


@pytest.fixture(scope="module", params=["fexit", "kprobes", "tracepoint"])
def kind(request, guest):
    setting = f"[Service]\nEnvironment=RANKWATCH_CALL_PROBES={request.param}"
    guest.shell(f"mkdir -p $(dirname {DROP_IN}); echo '{setting}' > {DROP_IN}; {RESTART}")
    yield request.param
    guest.shell(f"rm -f {DROP_IN}; {RESTART}")


@pytest.mark.ci_kernel("6.1", "6.12")
def test_fexit_is_chosen_and_no_probe_runs_on_every_call(guest):
    job = guest.start(*guest.toy_job())
    victim = job.ready()[1]
    links = guest.shell("cat /proc/$(systemctl show --value -p MainPID rankwatch)/fdinfo/* || :")
    guest.run("kill", "-9", victim)
    job.wait()
    assert "sched_process_exit" in links
    assert "sys_exit" not in links
    assert guest.ask("doctor")["call_probes"] == "fexit"


@pytest.mark.only_kernel("6.12")
@pytest.mark.parametrize("scenario", FROM_CALLS, ids=lambda each: each.name)
def test_cause(guest, kind, scenario):
    _, _, culprit = scenario.play(guest, guest.toy_job)
    root = root_cause(guest.ask("why", culprit), scenario.cause, culprit)
    assert root["confidence"] == "observed"
    assert scenario.says in one_screen(guest, culprit)
    assert guest.ask("doctor")["call_probes"] == kind
