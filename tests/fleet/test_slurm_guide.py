"""Follows the guide for Slurm with the deb, on a node where Slurm runs and rankwatch is new."""

import os
import shlex
import shutil
import tempfile

import pytest

from support.guest import Guest
from support.guest_image import checkout_disk, cluster_image
from support.guides import blocks
from support.machine import CHECKOUT
from support.managers import start_slurm
from support.packages import package
from support.requirements import unavailable

pytestmark = [pytest.mark.timeout(900, func_only=True), pytest.mark.xdist_group("slurm")]
# The guest has no sudo, and the tests' own rankwatch must not be found.
SHELL = 'PATH=/usr/bin:/usr/sbin; sudo() { "$@"; }\n'


class FreshNode(Guest):
    def install(self):
        self.shell("rm -f /usr/local/bin/rankwatch")


@pytest.fixture
def node(wheel, tmp_path):
    if os.geteuid() != 0 or not shutil.which("qemu-system-x86_64"):
        unavailable("the guest needs root and QEMU")
    files = [package("deb"), CHECKOUT / "deploy/slurm/epilog.sh", CHECKOUT / "examples/leak.py"]
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as folder:
        machine = FreshNode(
            cluster_image(), [checkout_disk(wheel, tmp_path, files)], "6.12", folder
        )
        try:
            machine.start_afresh()
            start_slurm(machine, "MessageTimeout=60\n")
            yield machine
        finally:
            machine.stop()


def test_guide(node):
    def as_root(script):
        return node.shell(f"{SHELL}cd /opt/rankwatch\n{script}")

    (service,) = blocks("slurm", 2)
    assert "The daemon watches in the libbpf tier" in as_root(service)
    epilog, setting, reconfigure = blocks("slurm", 3)
    as_root(f"{epilog}printf %s {shlex.quote(setting)} >> /etc/slurm/slurm.conf\n{reconfigure}")
    node.await_true("sinfo -h -o %T | grep -qx idle")

    submit, read = blocks("slurm", 4)
    job = node.shell(f"{SHELL}cp /opt/rankwatch/leak.py .\n{submit}echo $job", user="alice")
    node.await_true('test -z "$(squeue -h)"')
    # This node has no slurmdbd; test_slurm.py has.
    without_sacct = [line for line in read.splitlines() if not line.startswith("sacct")]
    assert len(without_sacct) == 2
    for command in without_sacct:
        answer = node.shell(f"{SHELL}job={job}; {command}", user="alice")
        print(answer)
        assert f"Slurm job {job} ran out of memory (OOM)" in " ".join(answer.split())
        assert "in train" in answer
