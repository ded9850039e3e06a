"""What scripts/package makes for a release, and the workflow that runs it."""

import hashlib
import subprocess
import sys
import zipfile

import pytest

from support.conda import conda_environment
from support.machine import CHECKOUT
from support.packages import package

pytestmark = pytest.mark.timeout(1200, func_only=True)


def test_workflows_pass_actionlint(host):
    workflows = list(CHECKOUT.glob(".github/workflows/*.yml"))
    assert workflows
    host.run(conda_environment("actionlint", "actionlint") / "bin/actionlint", *workflows)


@pytest.mark.parametrize("arch", ["amd64", "arm64"])
def test_checksum_and_contents_come_with_a_package(arch):
    deb = package("deb", arch)
    sums = dict(line.split()[::-1] for line in (deb.parent / "SHA256SUMS").read_text().splitlines())
    assert sums[deb.name] == hashlib.sha256(deb.read_bytes()).hexdigest()
    rows = [line.split("\t") for line in deb.with_suffix(".deb.contents.tsv").open()]
    licences = {name: licence for name, _, licence, _ in rows}
    assert {"rankwatch", "python", "libbpf", "py-spy", "uvloop"} < licences.keys()
    assert (licences["libbpf"], licences["elfutils"]) == ("BSD-2-Clause", "LGPL-3.0-or-later")
    assert any(name.startswith("elfutils_") and ".orig." in name for name in sums)


def test_wheel_loads_its_own_libbpf(host, ebpf):
    wheel = package("wheel")
    assert "rankwatch/sources/bpf/lib/licenses/libbpf/LICENSE" in zipfile.ZipFile(wheel).namelist()
    host.run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", wheel)
    program = (
        "from rankwatch.sources import doctor; print(doctor.check_evidence()[0]);"
        "print(open('/proc/self/maps').read())"
    )
    output = host.run("python", "-c", program, env={"PYTHONPATH": f"{host.folder}/site"}).stdout
    assert output.startswith("libbpf\n")
    loaded = {line.split()[-1] for line in output.splitlines() if "libbpf.so" in line}
    assert loaded == {f"{host.folder}/site/rankwatch/sources/bpf/lib/libbpf.so.1"}


def test_build_refuses_what_would_not_run_on_glibc_2_28(tmp_path):
    source = "#include <unistd.h>\nint main(void) { return close_range(3, 4, 0); }"
    options = ["-D_GNU_SOURCE", "-Wl,--no-as-needed,-rpath,/home/builder", "-l:libz.so.1"]
    compiler = ["gcc", "-xc", "-", *options, "-o", tmp_path / "program"]
    subprocess.run(compiler, input=source, text=True, check=True)
    check = (
        "import pathlib, sys; from packager import common, elf;"
        "elf.check(pathlib.Path(sys.argv[1]), common.ARCHITECTURES['arm64'])"
    )
    command = [sys.executable, "-c", check, tmp_path]
    refusal = subprocess.run(command, cwd=CHECKOUT / "scripts", capture_output=True, text=True)
    assert set(refusal.stderr.splitlines()) > {
        "program needs GLIBC_2.34",
        "program needs libz.so.1",
        "program looks in /home/builder",
        "program is not for arm64",
        "program does not load with pages of 65536 bytes",
    }
