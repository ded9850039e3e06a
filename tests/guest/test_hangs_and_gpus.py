"""Under the service's restrictions, and on kernels with and without batches of uprobes."""

import pytest

from support.driver_log import log_xid
from support.reports import MIB, one_screen, rank, root_cause


@pytest.fixture(scope="module")
def put_back(guest):
    yield
    guest.shell("rm -rf /etc/rankwatch /usr/lib/libnvidia-ml.so.1; systemctl restart rankwatch")


@pytest.fixture
def folder(guest, put_back):
    """Also gives the daemon a fake driver and a short stall threshold."""
    guest.shell(
        "test ! -e /usr/lib/libnvidia-ml.so.1 || exit 0;"
        "mkdir -p /etc/rankwatch; echo 'stall_seconds = 3' > /etc/rankwatch/config.toml;"
        "cp /opt/rankwatch/libnvidia-ml.so.1 /usr/lib; systemctl restart rankwatch"
    )
    return guest.shell("mktemp -d", user="alice")


def give_gpus(guest, pids):
    lines = "".join(f"process {number} {pid} 17000\n" for number, pid in pids.items())
    guest.shell(f"echo '{lines}' > /run/fake-nvml")
    guest.await_report(pids[0], lambda report: all(rank(report, each)["gpus"] for each in pids))


def test_stall_and_then_an_xid(guest, folder):
    command = guest.toy_job(program="nccl_calls")
    job = guest.start("env", "-C", folder, "NCCL_FOLDER=/opt/rankwatch", *command, user="alice")
    pids = job.ready()
    give_gpus(guest, pids)

    def tell(order):
        guest.shell(f'echo "{order}" | tee {folder}/orders-?', user="alice")

    tell("await_probes(); world = formed('id', 2, RANK)")
    job.expect("done", 2)
    tell("call('Reduce', world, 103 - 2 * RANK); watchdog([world] * (RANK == 0))")
    report = guest.await_report(pids[0], lambda each: each["job"]["stall"])
    assert [rank(report, each)["collective"]["count"] for each in (0, 1)] == [103, 101]
    assert (report["job"]["stall"]["ranks"], rank(report, 1)["stack"][0]["function"]) == (
        [1],
        "<module>",
    )
    (entry,) = guest.journal(f"RANKWATCH_JOB={report['job']['id']}")
    assert (entry["RANKWATCH_EVENT"], entry["RANKWATCH_CAUSE"], entry["RANKWATCH_PID"]) == (
        "stall",
        "hang_blocked",
        str(pids[1]),
    )
    assert guest.ask("stacks", user="alice")[0]["groups"][0]["pids"] == [pids[0], pids[1]]
    assert guest.run("rankwatch", "stacks", pids[0], user="bob", check=False).returncode == 1

    log_xid(guest, "0000:4b:00", "31, pid=1, name=systemd, Ch 00000008")
    log_xid(guest, "0000:4b:00", "79, pid=1, name=systemd, GPU has fallen off the bus.")
    guest.run("kill", "-9", pids[0])
    job.wait()
    root = root_cause(guest.ask("why", pids[0]), "gpu_fault", pids[1])
    assert [each["xid"] for each in root["gpus"][0]["errors"]] == [79]
    assert "GPU 1: it fell off the bus (Xid 79)" in one_screen(guest, user="alice")
    guest.await_true("! pgrep -f 'gpu[.]nvml'")
    assert not any("nvml" in each["command"] for each in guest.ask("jobs"))


@pytest.mark.full
def test_link_in_another_network_namespace(guest, folder):
    command = [*guest.job("cut_off"), *guest.job("nccl_calls")]
    job = guest.start("env", "-C", folder, "NCCL_FOLDER=/opt/rankwatch", "unshare", "-n", *command)
    pid = job.ready(1)[0]
    order = "await_probes(); call('AllReduce', w := formed('id', 2, 0), 5); watchdog([w])"
    guest.shell(f'echo "{order}" > {folder}/orders-0')
    # The stall is reported even if the links could not be read yet.
    report = guest.await_report(pid, lambda each: (each["job"]["stall"] or {}).get("links"))
    links = report["job"]["stall"]["links"]
    assert [(each["name"], each["up"]) for each in links] == [("cable0", False)]


def test_oom_kill_says_that_the_gpu_was_not_the_problem(guest, folder):
    job = guest.start(*guest.scope("with-gpus", "MemoryMax=120M"), *guest.toy_job("allocate"))
    pids = job.ready()
    give_gpus(guest, pids)
    guest.run("kill", "-USR1", pids[1])
    job.wait()
    assert (
        root_cause(guest.ask("why", pids[1]), "oom_cgroup", pids[1])["gpus"][0]["own"]
        == 17000 * MIB
    )
    assert "16.6 GiB of 24.0 GiB, no errors: not a GPU memory problem" in one_screen(guest, pids[1])
