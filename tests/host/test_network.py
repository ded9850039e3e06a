"""Ranks that never meet, and gloo without a network. Everything stays on loopback."""

import re

import pytest

from support.machine import free_port

JOIN = (
    "import datetime, torch.distributed as dist\n"
    "dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=2))"
)


@pytest.fixture(params=["libbpf", "procfs"])
def tier(request):
    if request.param == "libbpf":
        request.getfixturevalue("ebpf")
    return request.param


def root_cause_of(host, tier, rank, world_size, port, joining=JOIN, **variables):
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables |= {"RANK": rank, "WORLD_SIZE": world_size}
    (host.folder / "train.py").write_text(joining)
    settings = [f"{name}={value}" for name, value in variables.items()]
    job = host.watch("env", *settings, "python", "train.py", tier=tier)
    return host.report(job)["root_cause"]


def test_nothing_listens_at_the_masters_address(host, tier):
    port = free_port()
    root = root_cause_of(host, tier, 1, 2, port)
    assert (root["cause"], root["reason"]) == ("rendezvous_failed", "rendezvous.unreachable")
    assert f"(127.0.0.1, {port})" in root["summary"]


@pytest.mark.full
def test_one_of_two_nodes_is_missing(host, tier):
    # Left to itself, the store would listen on every address.
    joining = (
        "import datetime, os, socket, torch.distributed as dist\n"
        "address = '127.0.0.1', int(os.environ['MASTER_PORT'])\n"
        "listener = socket.create_server(address).detach()\n"
        "dist.TCPStore(*address, 2, True, datetime.timedelta(seconds=2), master_listen_fd=listener)"
    )
    port = free_port()
    root = root_cause_of(host, tier, 0, 2, port, joining)
    assert (root["cause"], root["reason"]) == ("rendezvous_failed", "rendezvous.ranks_missing")
    assert "1/2 clients joined" in root["summary"] and f"127.0.0.1:{port}" in root["summary"]


@pytest.mark.full
def test_torchrun_cannot_reach_its_rendezvous(host, tier):
    port = free_port()
    job = host.watch(
        "torchrun", "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}",
        "--rdzv-conf=is_host=false,read_timeout=2", "--no-python", "true", tier=tier,
    )  # fmt: skip
    root = host.report(job)["root_cause"]
    assert root["cause"] == "rendezvous_failed"
    assert f"(127.0.0.1, {port})" in root["summary"]
    lost_peer = r"lost (\w+ )?connection to|had failed\.|data worker exited"
    assert not re.search(lost_peer, " ".join(job.stderr.split()))


def test_gloo_is_given_an_interface_that_does_not_exist(host, tier):
    joining = (
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    )
    root = root_cause_of(host, tier, 0, 1, free_port(), joining, GLOO_SOCKET_IFNAME="absent0")
    assert (root["cause"], root["reason"]) == ("network_error", "network.gloo_no_address")
    assert "absent0" in root["summary"] and "GLOO_SOCKET_IFNAME" in root["advice"][0]
