"""The story "save": a rank on the second of two nodes is killed as the checkpoint is written."""

import re
import shutil
from pathlib import Path

import ClusterShell
import pytest

from support.cluster import Cluster
from support.reports import MIB, assert_follows_root, one_screen, rank, root_cause


@pytest.fixture
def cluster(guest, tmp_path):
    """Only the node that asks has ClusterShell."""
    folder = guest.shell("mktemp -d -p /var/tmp")
    packages = Path(ClusterShell.__file__).parents[1]
    with open(shutil.make_archive(tmp_path / "extra", "tar", packages, "ClusterShell")) as archive:
        guest.run("tar", "-xC", folder, stdin=archive)
    cluster = Cluster(guest, f"{folder}/cluster", "/usr/sbin/sshd", ["gpu01", "gpu02"])
    cluster.environment = {"PYTHONPATH": folder}
    return cluster


def limited(guest, name, mebibytes):
    return [*guest.limited_slice(name, f"MemoryMax={mebibytes}M"), "rankwatch", "run", "--"]


def check_answer(cluster, job, mebibytes):
    job.wait()
    text = one_screen(cluster, *cluster.hosts())
    report = cluster.ask("why", *cluster.hosts())
    root = root_cause(report, "oom_cgroup", job.pids[1])
    assert (root["host"], root["rank"], root["confidence"]) == ("gpu02", 1, "observed")
    assert (root["memory"]["limit"], root["memory"]["pattern"]) == (mebibytes * MIB, "spike")
    assert_follows_root(report, rank(report, 0))
    assert text.startswith(f"Rank 1 (pid {job.pids[1]} on gpu02) was killed")
    assert re.search(r"saving: hungry\.py:\d+ in take", text)
    assert "while saving final-checkpoint.pt" in text


def test_save_across_nodes(guest, cluster):
    job = cluster.launch("save", program="hungry", gpu02=limited(guest, "second", 300))
    check_answer(cluster, job, 300)


@pytest.mark.torch
def test_save_across_nodes_with_torchrun(guest, cluster):
    watcher = limited(guest, "training", 800)
    job = cluster.launch_torchrun("hungry", "save", "--fsdp", "full_shard", gpu02=watcher)
    check_answer(cluster, job, 800)
