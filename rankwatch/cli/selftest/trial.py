"""Plays one check's job under `rankwatch run`, with a store, a socket and settings of its own."""

import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rankwatch.cli.saving import save
from rankwatch.cli.selftest.checks import Check, Seen
from rankwatch.cli.selftest.gpus import only_these
from rankwatch.cli.selftest.processes import ProcessTree
from rankwatch.client.locate import engine_address
from rankwatch.client.node import NodeClient
from rankwatch.model.bundle import Bundle
from rankwatch.model.errors import RankwatchError
from rankwatch.model.gpus import Gpu
from rankwatch.model.masking import mask_output
from rankwatch.model.messages import msg
from rankwatch.model.report import Report
from rankwatch.model.selftest import PROGRAM
from rankwatch.query.bundles import from_store
from rankwatch.sources.helper import helper_command
from rankwatch.store import Store

# Those of a job around this one, and those that would change how CUDA and NCCL fail.
_FOREIGN_VARIABLES = (
    "LOCAL_", "WORLD_SIZE", "GROUP_", "NODE_RANK", "CROSS_", "MASTER_", "TORCHELASTIC_",
    "SLURM_", "OMPI_", "PMI", "NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF", "CUDA_ENABLE_COREDUMP", "CUDA_LAUNCH_BLOCKING",
)  # fmt: skip
# As victim.py writes them, which cannot import rankwatch.
_VICTIMS_WORDS = (
    msg("no error was raised."),
    msg("the collectives finished where they should have hung."),
)


class Trial:
    """The job and this process tell each other things by files in `folder`; see victim.py."""

    def __init__(self, check: Check, folder: str, end: float) -> None:
        self._check, self._folder, self._end = check, Path(folder), end
        self._stall_seconds = 4.0 if check.on_gpu else 1.5
        self._report: Report | None = None

    def play(self, python: str, gpus: list[Gpu], log: str) -> Seen:
        """Runs the job to its end or its stall, and saves its output as `log`."""
        with open(self._folder / "output", "wb") as output:
            run = ProcessTree(
                self._command(python if self._check.on_gpu else sys.executable, len(gpus)),
                env=self._environment(gpus),
                cwd=self._folder,
                stdout=output,
                stderr=output,
            )
        try:
            return self._follow(run)
        finally:
            run.end()
            save("".join(f"{mask_output(line)}\n" for line in self._lines("output")).encode(), log)

    def _command(self, python: str, gpus: int) -> list[str]:
        # A copy, since Python would import its neighbours, and a stack leaves out installed code.
        script = shutil.copy(Path(__file__).with_name("victim.py"), self._folder / PROGRAM)
        job = [python, str(script), self._check.name, str(self._check.ranks), str(gpus)]
        return helper_command("rankwatch.cli", ["run", "--report", "report", "--", *job])

    def _environment(self, gpus: list[Gpu]) -> dict[str, str]:
        (self._folder / "config.toml").write_text(
            f"stall_seconds = {self._stall_seconds}\n"
            f"sample_seconds = 0.25\ngpus = {json.dumps(self._check.on_gpu)}\n"
        )
        kept = {
            name: value
            for name, value in os.environ.items()
            if name != "RANK" and not name.startswith(_FOREIGN_VARIABLES)
        }
        private = {
            "RANKWATCH_CONFIG": str(self._folder / "config.toml"),
            "RANKWATCH_STATE_DIR": str(self._folder / "state"),
            "RANKWATCH_SOCKET": "socket",  # relative, since a socket's path has to be short
        }
        return kept | private | only_these(gpus)

    def _follow(self, run: ProcessTree) -> Seen:
        check, client = self._check, NodeClient(engine_address(*run.key), timeout=2)

        def await_job(condition: Callable[[], object]) -> bool:
            while not run.has_ended and time.monotonic() < self._end:
                with contextlib.suppress(RankwatchError):
                    self._report = client.why(victim) if (victim := self._victim()) else None
                if condition():
                    return True
                time.sleep(0.1)
            return False

        # Polling can miss a short life, and the job is to fail as one that has run for a while.
        if started := await_job(self._is_sampled):
            run.note_members()
            (self._folder / "go").touch()
            if check.name == "kill":
                run.kill(self._victim() or 0)
                (self._folder / "acting").touch()
            await_job(self._has_stalled)

        bundle = None
        with contextlib.suppress(RankwatchError, OSError, ValueError):
            if run.has_ended:
                bundle = self._read_records()
            elif self._report:
                bundle = client.bundle(job=self._report.job.id)
        return Seen(self._report, bundle, self._victim(), self._obstacle(run, started))

    def _victim(self) -> int | None:
        return next(map(int, self._lines(f"ready-{self._check.ranks - 1}")), None)

    def _is_sampled(self) -> bool:
        """Whether all ranks are ready, and rankwatch knows them or has had the time to."""
        files = [self._folder / f"ready-{rank}" for rank in range(self._check.ranks)]
        if not all(file.exists() for file in files):
            return False
        ranks = (
            [each for each in self._report.findings if each.role == "rank"] if self._report else []
        )
        known = [each for each in ranks if each.gpus or not self._check.on_gpu]
        waited = time.time() - max(file.stat().st_mtime for file in files)
        return len(known) == len(files) or waited > 5

    def _has_stalled(self) -> bool:
        """Whether a stall decides the check. One that a slow start or exit caused does not."""
        stall, acting = self._report and self._report.job.stall, self._folder / "acting"
        if not stall or (self._check.cause and not self._check.hangs) or not acting.exists():
            return False
        return time.time() - acting.stat().st_mtime > self._stall_seconds

    def _read_records(self) -> Bundle:
        self._report = None
        self._report = Report.from_dict(json.loads((self._folder / "report").read_text()))
        with contextlib.closing(Store(str(self._folder / "state"), create=False)) as store:
            return from_store(store, self._report)

    def _obstacle(self, run: ProcessTree, started: bool) -> str | None:
        """Returns why the job did not do what was meant, by its own word and not the watcher's."""
        if problem := self._lines("problem"):
            return next((own for own in _VICTIMS_WORDS if own == problem[0]), problem[0])
        if not started or not (self._folder / "acting").exists():
            return msg("it ended early.") if run.has_ended else msg("it was not ready in time.")
        if self._check.hangs and run.has_ended:
            return msg("it ended where it should have hung.")
        if not self._check.hangs and not run.has_ended and time.monotonic() >= self._end:
            return msg("it did not end in time.")
        return None

    def _lines(self, name: str) -> list[str]:
        try:
            return (self._folder / name).read_text(errors="replace").splitlines()
        except FileNotFoundError:
            return []
