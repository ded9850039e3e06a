"""rankwatch itself under conda-forge's Python 3.10, which lacks os.memfd_create and pidfd_open."""

import ast
import json
import subprocess

import pytest

from support.conda_packages import dependencies_for
from support.machine import CHECKOUT
from support.pythons import conda_python
from support.users import ALICE, as_caller, let_users_in

# Their names depend on the headers that a Python was built against.
PLATFORM_MODULES = {
    "errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "termios", "time",
}  # fmt: skip


@pytest.fixture
def rankwatch(host):
    python, packages = conda_python("3.10"), dependencies_for("3.10")
    return ["env", f"PYTHONPATH={CHECKOUT}:{packages}", python, "-B", "-m", "rankwatch"]


def test_only_the_stand_ins_use_what_it_lacks(host):
    used = {
        (node.value.id, node.attr, path.name)
        for path in (CHECKOUT / "rankwatch").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in PLATFORM_MODULES
        # Otherwise it is a variable of that name.
        if hasattr(__import__(node.value.id), node.attr)
    }
    lacking = f"print(sorted(u for u in {used} if not hasattr(__import__(u[0]), u[1])))"
    assert ast.literal_eval(host.run(conda_python("3.10"), "-c", lacking).stdout) == [
        ("os", "memfd_create", "linux.py"),
        ("os", "pidfd_open", "linux.py"),
    ]


@pytest.mark.parametrize("user", ["root", "unprivileged"])
def test_exception_is_explained_without_ebpf(host, rankwatch, user):
    shared = let_users_in(host)
    caller, tier = ([], ["--tier", "procfs"]) if user == "root" else (as_caller(ALICE), [])
    options = [*tier, "--report", shared / "report", "--on-event", f"cat > {shared}/event"]
    command = [conda_python("3.10"), "-c", "print('ran'); {}['the key']"]
    job = host.start(
        *caller, *rankwatch, "run", *options, "--", *command,
        env={"RANKWATCH_STATE_DIR": str(shared / "state")}, stderr=subprocess.PIPE,
    )  # fmt: skip
    output, errors = job.process.communicate()
    assert (output, job.wait(), b"cannot watch" in errors) == (b"ran\n", 1, False), errors
    report = json.loads((shared / "report").read_text())
    assert (report["tier"], report["root_cause"]["exception"]["type"]) == ("procfs", "KeyError")
    assert json.loads((shared / "event").read_text())["cause"] == "python_exception"


def test_exits_are_seen_through_pidfds(host, rankwatch):
    program = (
        "import select, subprocess; from rankwatch import linux\n"
        "child = subprocess.Popen('true'); select.select([linux.pidfd_open(child.pid)], [], [])\n"
        "print(child.poll()); linux.pidfd_open(child.pid)"
    )
    result = host.run(*rankwatch[:-2], "-c", program, check=False)
    assert (result.stdout, "ProcessLookupError" in result.stderr) == ("0\n", True)
