"""The Tab key in real shells."""

import shutil

import pytest

from support.requirements import unavailable
from support.screen import Screen

SHELLS = {
    "bash": (["bash", "--norc", "-i"], "source <(rankwatch completion bash)"),
    "zsh": (["zsh", "-f"], "autoload compinit; compinit -u -D; source <(rankwatch completion zsh)"),
    "fish": (
        ["fish", "--no-config", "--private"],
        "set fish_autosuggestion_enabled 0; rankwatch completion fish | source",
    ),
}


@pytest.mark.parametrize(
    "name", ["bash", *(pytest.param(each, marks=pytest.mark.full) for each in ("zsh", "fish"))]
)
def test_tab(host, name):
    if not shutil.which(name):
        unavailable(name)
    host.run("rankwatch", "run", "--tier", "procfs", "--", "true")
    (job,) = host.ask("jobs")
    (host.folder / "training.log").touch()
    command, setup = SHELLS[name]
    home = {"HOME": str(host.folder), "HISTFILE": "", "INPUTRC": "/dev/null"}
    shell = Screen(host, *command, columns=200, env=home)
    shell.type(f"{setup}; printf '%s\\n' loaded | tr a-z A-Z\n")
    shell.expect("LOADED")
    for typed, completed in [
        ("compl", "completion"),
        ("completion z", "completion zsh"),
        ("events --fo", "events --follow"),
        ("top --once --int", "top --once --interval"),
        ("run --rep", "run --report"),
        ("run --tier net", "run --tier netlink"),
        ("why --log trai", "why --log training.log"),
        (f"why --job {job['id'][:2]}", f"why --job {job['id'][:8]}"),
        ("run -- sha256s", "run -- sha256sum"),
        ("run --tier bcc -- sha512s", "run --tier bcc -- sha512sum"),
        ("run sha384s", "run sha384sum"),
        ("run -- cat trai", "run -- cat training.log"),
    ]:
        # What follows the Tab shows that the shell is done with it.
        shell.type(f"\x15rankwatch {typed}\t")
        shell.type("END")
        line = shell.until(
            lambda text, typed=typed: typed in text and "END" in text.split(typed)[-1]
        )
        assert "unknown option" not in line
        assert f"rankwatch {completed}" in line.splitlines()[-1], line
        shell.type("\x15")
        shell.until(lambda text: "END" not in text)
