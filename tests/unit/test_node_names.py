"""Which nodes `why --hosts` asks, and how it names many of them."""

import subprocess
import sys

import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.cli import main
from rankwatch.cli.hosts.names import nodes_to_ask, parse_hostfile
from rankwatch.model.errors import BadRequest
from rankwatch.model.folding import fold_names, some_nodes

HOSTFILE = (
    "# the job\ngpu01 slots=8\n\n gpu02\tslots = 8 max_slots=8 # new\ngpu03:8\ngpu01\nfe80::1"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_hostfile(encoding, newline):
    content = HOSTFILE.replace("\n", newline).encode(encoding)
    assert parse_hostfile(content, "hosts") == ["gpu01", "gpu02", "gpu03", "fe80::1"]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"gpu01\ngpu02 gpu03\n", "hosts line 2: cannot read 'gpu02 gpu03'"),
        (b"# none\n", "hosts lists no nodes"),
        (b"-oProxyCommand=id\n", "hosts line 1: '-oProxyCommand=id' is not a host's name"),
    ],
)
def test_bad_hostfile(content, says):
    with pytest.raises(BadRequest, match=says):
        parse_hostfile(content, "hosts")


@pytest.mark.parametrize(
    "nodeset",
    ["-v", "a;id", "$(id)", "a b", "me@-v", "gpu[1-", "gpu[3-1]", "n[1-99999999999]", "7"],
)
def test_what_names_no_host_is_refused(nodeset):
    with pytest.raises(BadRequest, match="--hosts"):
        nodes_to_ask(nodeset, None)


def test_slurm_allocation(monkeypatch):
    monkeypatch.delenv("SLURM_NODELIST", raising=False)
    monkeypatch.setenv("SLURM_JOB_NODELIST", "a[09-10],b1")
    assert nodes_to_ask("", None) == ["a09", "a10", "b1"]
    monkeypatch.delenv("SLURM_JOB_NODELIST")
    with pytest.raises(BadRequest, match="not a Slurm allocation"):
        nodes_to_ask("", None)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--log", "-", "--hosts", "gpu01"], "--log cannot be used with --hosts"),
        (["--timeout", "3"], "give --hosts or --hostfile too"),
        (["--hostfile", "/no/such/file"], "cannot read the hostfile"),
    ],
)
def test_bad_usage(capsys, arguments, says):
    assert main(["why", *arguments]) == 2
    assert says in capsys.readouterr().err


def test_without_ssh(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["why", "--hosts", "gpu01.invalid"]) == 3
    assert "needs ssh, which is not on the PATH" in capsys.readouterr().err


def test_without_clustershell():
    hide = "import sys; sys.modules['ClusterShell'] = None; import rankwatch.__main__"
    command = [sys.executable, "-c", hide, "why", "--hosts", "gpu01"]
    asked = subprocess.run(command, capture_output=True, text=True)
    assert asked.returncode == 2
    assert "pip install ClusterShell" in asked.stderr


@given(st.sets(st.from_regex(r"(gpu|r[12]n)[019]{0,3}(-ib)?", fullmatch=True), min_size=1))
def test_folded_names_can_be_given_to_hosts(names):
    assert set(NodeSet(fold_names(names))) == names


def test_scattered_nodes_are_counted():
    assert some_nodes(f"gpu{each:02}" for each in range(2, 65)) == "gpu[02-64]"
    odd = [f"gpu{each:02}" for each in range(1, 65, 2)]
    assert some_nodes(odd) == "gpu[01,03,05,07,... (32 nodes)"


def test_endless_number_is_refused():
    with pytest.raises(BadRequest, match="line 1: cannot read"):
        parse_hostfile(b"9" * 5000 + b",a", "f")
