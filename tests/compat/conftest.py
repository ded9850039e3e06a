import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from compat.recordings import RELEASES, Release
from rankwatch.cli import main
from support.requirements import unavailable


@pytest.fixture(scope="session", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return Release(request.param)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs rankwatch with no daemon and `tmp_path` as its state folder, as the recorder did."""
    monkeypatch.setenv("RANKWATCH_SOCKET", str(tmp_path / "none"))
    monkeypatch.setenv("RANKWATCH_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("RANKWATCH_CONFIG", os.devnull)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        output = capsys.readouterr().out
        return {"status": status, "output": json.loads(output) if output else None}

    return run


@pytest.fixture(scope="session")
def as_root():
    if os.geteuid():
        unavailable("the recorded jobs are root's, and only root may see them")


@pytest.fixture(scope="session")
def daemon(release, as_root):
    """The folder of today's daemon on the release's store, with `socket` and `metrics` in it."""
    # Not tmp_path, whose names are too long for a socket.
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as name:
        folder = Path(name)
        release.unpack_store("gpu01", folder)
        (folder / "config.toml").write_text(f"metrics_file = '{folder}/metrics'\n")
        variables = {
            "RANKWATCH_SOCKET": f"{folder}/socket",
            "RANKWATCH_STATE_DIR": name,
            "RANKWATCH_CONFIG": f"{folder}/config.toml",
        }
        # It watches only itself, so that other tests' jobs stay out of its answers.
        script = 'exec "$0" -m rankwatch daemon --tier procfs --under $$'
        with subprocess.Popen(
            ["sh", "-c", script, sys.executable], env=os.environ | variables, stderr=subprocess.PIPE
        ) as process:
            assert any(b"listening on" in line for line in process.stderr)
            yield folder
            process.kill()
