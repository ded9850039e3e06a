"""Installs outside the checkout, and explains a death with no compiler in reach."""

import re
import shutil
import sys
import zipfile

import pytest

from support.machine import CHECKOUT

pytestmark = pytest.mark.usefixtures("ebpf")


@pytest.fixture
def git_url(host):
    """A repository with the checkout's files as they are now."""
    copy = host.folder / "repository"
    listed = host.run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in filter(None, listed.stdout.split("\0")):
        if (CHECKOUT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    commit = "git -c user.name=test -c user.email=test@localhost commit -qm copy"
    host.run("sh", "-c", f"git init -q && git add . && {commit}", cwd=copy)
    return f"git+file://{copy}"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git_url", marks=pytest.mark.full)])
def test_install(host, request, source):
    tools, environment = host.folder / "tools", host.folder / "venv"
    tools.mkdir()
    for name in ("git", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    bare = {"PATH": str(tools)}
    host.run(sys.executable, "-m", "venv", environment)
    host.run(environment / "bin/pip", "install", request.getfixturevalue(source), env=bare)

    job = host.start(
        environment / "bin/rankwatch", "run", "--report", host.report_file, "--",
        "/bin/sh", "-c", "kill -9 $$", env=bare,
    )  # fmt: skip
    report = host.report(job)
    assert (report["tier"], report["root_cause"]["cause"]) == ("libbpf", "killed_by_process")


def test_wheel_has_every_file_that_bcc_includes(wheel):
    with zipfile.ZipFile(wheel) as archive:
        folder = zipfile.Path(archive, "rankwatch/sources/bpf/bcc/c/")
        sources = {each.name: each.read_text() for each in folder.iterdir()}
    included = set(re.findall(r'#include "(.+)"', "".join(sources.values())))
    assert included == sources.keys() - {"rankwatch.bcc.c", "LICENSE"} > {"signals.c"}
