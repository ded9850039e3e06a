"""Frames of `top` for jobs larger and longer than a test can run."""

import time

import pytest

from rankwatch.model.listings import RankRow, rank_rows
from rankwatch.model.report import Collective, Gpu, MemoryWarning
from rankwatch.model.text import timestamp
from rankwatch.render.layout import columns
from rankwatch.render.top import Reading, render_frame
from support.imagined import GIB, imagined_report


def now(ago=0):
    return timestamp(time.time_ns() - ago * 10**9)


def frame(rows, width=80, height=24, **reading):
    lines = render_frame(Reading(rows, now(), **reading), width, height, unicode=True)
    return ["".join(text for text, _ in line) for line in lines]


def cells(lines, row=-1):
    return dict(zip(lines[1].split(), lines[row].split(), strict=False))


@pytest.fixture(scope="module")
def busy_node():
    healthy = imagined_report(100, job_id="aaaa0000")
    return rank_rows(healthy) + rank_rows(imagined_report(8, killed=5, job_id="bbbb0000"))


def test_every_figure_fits_80_columns():
    report = imagined_report(2)
    for each in report.findings:
        each.gpus = [Gpu(each.rank, total=80 * GIB, own=17 * GIB, utilization=97)]
        each.collective = Collective("all_reduce", 120_000, now(ago=30))
        each.memory.cgroup = each.memory.cgroup.replace(shared=False, page_cache=3 * GIB)
    lines = frame(rank_rows(report))
    assert "10.7 GiB of 16.0 GiB (67%) in train.slice, page cache 1.0 GiB" in lines[3]
    assert cells(lines) == {
        "RANK": "1", "PID": "4000001", "STATE": "running", "MEM": "5.4G", "LIMIT": "34%",
        "TREND": "▁▇▇▇▇███", "1MIN": "+26M", "CACHE": "3.0G", "GPU": "1:17.0G/80G", "BUSY": "97%",
        "BEAT": "30s",
    }  # fmt: skip


def test_what_is_not_known_is_not_zero():
    (row,) = rank_rows(imagined_report(1))
    assert row.page_cache is None  # its cgroup is shared
    required = {key: value for key, value in row.to_dict().items() if not hasattr(RankRow, key)}
    shown = cells(frame([RankRow.from_dict(required)]))
    assert [shown[name] for name in ("MEM", "LIMIT", "TREND", "1MIN")] == ["?"] * 4
    assert cells(frame([row.replace(workers=4, workers_held=None)]))["MEM"] == "5.3G+"


def test_trouble_comes_first_and_the_rest_is_counted(busy_node):
    lines = frame(busy_node, height=12)
    assert lines[2].startswith("bbbb0000") and any(each.startswith("aaaa0000") for each in lines)
    ranks = [each.split()[:3] for each in lines if " 4000" in each[:14]]
    assert ranks[0] == ["5", "4000005", "failed"]
    assert lines[-1].startswith(f"{108 - len(ranks)} ranks hidden")
    assert "(1 in trouble) and 1 job hidden" in frame(busy_node, height=4)[-1]
    assert sum(" 4000" in each[:14] for each in frame(busy_node, height=None)) == 108


@pytest.mark.parametrize(("width", "height"), [(1, 1), (3, 2), (20, 3), (40, 10), (80, 24)])
def test_any_size_and_any_text(busy_node, width, height):
    hostile = "訓練\x1b[2J\n[red]" * 9
    rows = [
        each.replace(program=hostile, user=hostile, stall_summary=hostile) for each in busy_node
    ]
    lines = frame(rows, width, height, problem=hostile)
    assert len(lines) <= height
    assert all(columns(each) <= width and each.isprintable() for each in lines)


def test_warnings_pass_and_old_figures_say_so():
    report = imagined_report(4)
    report.job.warnings = [MemoryWarning(now(ago=30), "Rank 2 grows.", 2, GIB, None, 600.0)]
    lines = frame(rank_rows(report))
    assert (lines[3], cells(lines, 5)["STATE"]) == ("  Warning 30 s ago: Rank 2 grows.", "growing")
    report.job.warnings[0].time = now(ago=3600)
    lines = frame([each.replace(sampled=now(ago=300)) for each in rank_rows(report)])
    assert ("data is 5 min old" in lines[2], "Warning" in lines[3]) == (True, False)
