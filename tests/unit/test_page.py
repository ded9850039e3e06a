"""The page of `why --html`, without a browser."""

import pytest

from rankwatch.model.record import Record
from rankwatch.model.report import Frame, PythonException, Stall, Thread
from rankwatch.render.page import render_page
from support.imagined import imagined_report
from support.logs import SAMPLES, explain
from support.pages import HOSTILE, Page

# The fields that rankwatch itself reads.
VOCABULARY = ("time", "since", "started", "role", "cause", "id", "state", "kind")


def page_of(report):
    source = render_page(report, "1.0")
    assert source.replace("\n", "").isprintable()
    page = Page(source)
    page.assert_inert()
    return page


def spoil(value):
    if isinstance(value, Record):
        fields = {key: spoil(each) for key, each in vars(value).items() if key not in VOCABULARY}
        return value.replace(**fields)
    if isinstance(value, list):
        return [spoil(each) for each in value]
    return HOSTILE + "訓練\udcff" if isinstance(value, str) else value


@pytest.mark.parametrize("killed", [1, None], ids=["killed", "stalled"])
def test_text_in_every_field_stays_text(killed):
    report = imagined_report(2, killed=killed)
    report.job.stall = Stall(report.job.started, cause="hang_blocked", ranks=[1], advice=[""])
    for each in report.findings:
        each.stack, each.output, each.missing = [Frame("", 1, "")], [""], [""]
        each.threads = [Thread(1, "", False, False, each.stack)] * 2
        each.exception = PythonException("", "")
    text = page_of(spoil(report)).text
    assert text.count("<script>document.title='run'</script><img src=x>&amp;\\x1b[2J訓練") > 10
    assert "\x1b" not in text


@pytest.mark.parametrize(("ranks", "lines", "bands"), [(1, 1, 0), (8, 8, 0), (200, 3, 1)])
def test_ranks_against_their_limit(ranks, lines, bands):
    page = page_of(imagined_report(ranks, seconds=240, killed=0))
    styles = [each["class"] for each in page.all("polyline")]
    assert sum(each.startswith(("colour", "culprit")) for each in styles) == lines
    assert (styles.count("culprit"), len(page.all("polygon"))) == (1, bands)
    assert len(page.all("line", "limit")) == 1
    assert ("together" in page.text, "Limit of train.slice" in page.text) == (ranks > 1, True)
    for each in page.all("polyline"):
        points = [map(float, point.split(",")) for point in each["points"].split()]
        assert all(0 <= x <= 800 and 0 <= y <= 280 for x, y in points)


def test_long_run_gets_a_close_up():
    assert "The last minute" in page_of(imagined_report(2, seconds=21 * 86400, killed=0)).text


def test_limit_that_was_hit_is_never_replaced_by_another():
    report = imagined_report(2, killed=0)
    report.root_cause.memory.limit = None
    text = page_of(report).text
    assert ("The limit is not known" in text, "The host's RAM: 64" in text) == (True, False)


def test_every_sample_log(tmp_path):
    reports = filter(None, (explain(tmp_path, each.read_bytes()) for each in SAMPLES.iterdir()))
    for report in reports:
        page = page_of(report)
        assert "A history of memory: a log has none." in page.text and not page.all("svg")
