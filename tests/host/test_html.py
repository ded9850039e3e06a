"""`why --html` on a real failure, and in a real browser."""

import html
import json
import os
import re
import shutil
import sys

import pytest

from rankwatch.render.page import render_page
from support.imagined import imagined_report
from support.logs import sample
from support.pages import HOSTILE, Page
from support.requirements import unavailable

CHROMIUM = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
    "--disable-background-networking", "--disable-component-update",
    "--allow-file-access-from-files", "--enable-logging=stderr", "--dump-dom",
    *["--no-sandbox"] * (os.geteuid() == 0),
]  # fmt: skip
# The page runs no script, so one around it does the looking.
OBSERVER = """<iframe src="page.html" width="WIDTH" height="900"></iframe><script>
onload = () => {
  const page = frames[0], all = (selector) => [...page.document.querySelectorAll(selector)];
  const planted = page.document.createElement("script");
  planted.textContent = "document.title = 'run'";
  page.document.head.append(planted);
  document.body.textContent = JSON.stringify({
    title: page.document.title,
    text: page.document.body.innerText,
    paper: page.getComputedStyle(page.document.body).backgroundColor,
    overflow: page.document.documentElement.scrollWidth > page.innerWidth,
    fetched: page.performance.getEntriesByType("resource").length,
    culprits: all("polyline.culprit").map((each) => each.getBoundingClientRect().width),
  });
}</script>"""


def fail_with_hostile_text(host):
    (host.folder / "train.py").write_text(f"def step(): raise ValueError({HOSTILE!r})\nstep()\n")
    return host.report(host.watch(sys.executable, "train.py", tier="procfs"))


def test_page_of_a_real_failure(host):
    job = fail_with_hostile_text(host)["job"]["id"]
    written = host.run("rankwatch", "why", "--html", "page.html")
    source = (host.folder / "page.html").read_text()
    assert (written.stdout, written.stderr) == ("", "rankwatch: wrote page.html\n")
    assert host.run("rankwatch", "why", "--job", job, "--html", "-").stdout == source
    page = Page(source)
    page.assert_inert()
    for expected in ("What to try", "root cause", "Traceback of", "train.py:1", "<img src=x>&amp;"):
        assert expected in page.text


def test_mistakes_overwrite_nothing(host):
    (log := host.folder / "job.log").write_text(sample("deepspeed"))
    for arguments, status, text in [
        (["--log", log, "--html", "job.log"], 2, "would overwrite job.log"),
        (["--html", "job.log"], 2, "would overwrite job.log"),
        (["--html", "page.html"], 3, "no daemon"),
        (["--html", "4242"], 2, "why 4242 --html why.html"),
        (["--html", "page.html", "--json"], 2, "not allowed with"),
        (["--log", log, "--html", "nowhere/page.html"], 2, "No such file"),
    ]:
        result = host.run("rankwatch", "why", *arguments, check=False)
        assert (result.returncode, text in result.stderr) == (status, True), result.stderr
    assert (os.listdir(host.folder), log.read_text()) == (["job.log"], sample("deepspeed"))


def look(host, width, *options):
    if not (browser := shutil.which("chromium")):
        unavailable("chromium")
    (observer := host.folder / "observer.html").write_text(OBSERVER.replace("WIDTH", str(width)))
    profile = f"--user-data-dir={host.folder}/browser"
    result = host.run(browser, *CHROMIUM, profile, *options, observer.as_uri())
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", result.stdout, re.S)[1]))
    refusals = [line for line in result.stderr.splitlines() if "Content Security Policy" in line]
    assert len(refusals) == 1, "only the planted script is refused"
    assert (seen["title"] != "run", seen["fetched"], seen["overflow"]) == (True, 0, False)
    return seen


@pytest.mark.full
def test_hostile_text_in_a_browser(host):
    fail_with_hostile_text(host)
    host.run("rankwatch", "why", "--html", "page.html")
    seen = look(host, 360)
    assert "<script>document.title='run'</script><img src=x>" in seen["text"]
    assert seen["paper"] == "rgb(255, 255, 255)"


@pytest.mark.full
def test_a_thousand_ranks_in_the_dark(host):
    page = render_page(imagined_report(1000, killed=617), "1.0")
    (host.folder / "page.html").write_text(page)
    seen = look(host, 1000, "--blink-settings=preferredColorScheme=0")
    assert (seen["paper"], len(page) < 50_000) == ("rgb(20, 23, 28)", True)
    assert "range of 1,000 ranks" in seen["text"] and min(seen["culprits"]) > 600
