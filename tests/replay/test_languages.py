"""Every recorded failure and sample log in each language, and the READMEs' examples."""

import gzip
import itertools
import re
import sys

import pytest

from rankwatch.diagnosis.nodes import condense
from rankwatch.fleet.parts import _body, part_in
from rankwatch.model.messages import Message
from rankwatch.render.layout import columns
from support import logs, replays
from support.machine import CHECKOUT

sys.path.append(str(CHECKOUT / "scripts"))
import translations

CATALOGUES = sorted(translations.FOLDER.glob("*.po"))
LANGUAGES = ["en", *(file.stem for file in CATALOGUES)]
SENTENCES = ("summary", "advice", "basis", "ruled_out", "missing")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """By name, each with the text that it was made from."""
    found = {
        name: (replays.replay(name), gzip.decompress(file.read_bytes()).decode())
        for name in replays.names()
        for file in [replays.BUNDLES / f"{name}{replays.SUFFIX}"]
    }
    folder = tmp_path_factory.mktemp("logs")
    for file in logs.SAMPLES.glob("*.log"):
        if report := logs.explain(folder, file.read_bytes()):
            found[file.name] = report, file.read_text(errors="replace")
    return found


@pytest.fixture(scope="module")
def answers(reports):
    return {
        language: {name: replays.answer(report, language) for name, (report, _) in reports.items()}
        for language in LANGUAGES
    }


@pytest.mark.parametrize("file", CATALOGUES, ids=lambda file: file.stem)
def test_every_message_is_translated_with_its_placeholders(file):
    problems = list(translations.problems(translations.read(file), translations.extract()))
    assert not problems, "\n".join([*problems, "See: python scripts/translations.py"])


def test_catalogue_with_gaps_is_refused():
    template, catalogue = translations.Catalog(), translations.Catalog("zh_CN")
    for text in ("rank {rank}", "pid {pid}", "new", "guessed"):
        template.add(text)
    catalogue.add("rank {rank}", "rank {rank}")
    catalogue.add("pid {pid}", "pid {number}")
    catalogue.add("guessed", "猜", flags=["fuzzy"])
    catalogue.add("old", "旧")
    assert list(translations.problems(catalogue, template)) == [
        "other placeholders: pid {pid}",
        "not translated: new",
        "not translated: guessed",
        "not in the code: old",
    ]


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.slow
def test_answers_fit_80_columns(answers, language):
    lines = (line for answer in answers[language].values() for line in answer.split("\n"))
    assert [line for line in lines if columns(line) > 80] == []


@pytest.mark.parametrize("language", LANGUAGES)
def test_answers_fit_24_lines(answers, language):
    assert [name for name, answer in answers[language].items() if answer.count("\n") >= 24] == []


def test_no_chinese_line_begins_with_punctuation(answers):
    assert re.findall(r"(?m)^ *[，。、；：）].*", "\n".join(answers["zh_CN"].values())) == []


def test_every_sentence_of_a_finding_can_be_translated(reports):
    plain = {
        sentence
        for report, _ in reports.values()
        for told in filter(None, [*report.findings, report.job.stall, report.job.waiting])
        for field in SENTENCES
        for value in [getattr(told, field, [])]
        for sentence in ([value] if isinstance(value, str) else value)
        if not isinstance(sentence, Message)
    }
    assert plain == set()


def test_english_in_a_chinese_answer_is_the_jobs_own_or_the_translators(reports, answers):
    catalogue = translations.read(translations.FOLDER / "zh_CN.po")
    translated = " ".join(str(entry.string) for entry in catalogue).lower()
    left = {
        (phrase, name)
        for name, answer in answers["zh_CN"].items()
        for phrase in re.findall(r"(?<!\S)[A-Za-z][a-z']+(?: [a-z][a-z']+)+\b(?!\.\.\.)", answer)
        for pair in map(" ".join, itertools.pairwise(phrase.split()))
        if pair not in reports[name][1] and pair.lower() not in translated
    }
    assert left == set()


def test_a_nodes_part_keeps_its_messages_through_the_fleet(reports):
    failed = [report for report, _ in reports.values() if report.root_cause and report.tier]
    for report in failed[::20]:
        briefs = part_in(_body(condense(report, "gpu01"))).briefs
        (root,) = [brief for brief in briefs if brief.id == report.root_cause.id]
        assert root.summary.source == report.root_cause.summary.source


@pytest.mark.parametrize(("page", "language"), [("README.md", "en"), ("README.zh-CN.md", "zh_CN")])
def test_examples_in_the_readme_are_real_answers(answers, page, language):
    examples = re.findall(r"```text\n(.*?)\n```", (CHECKOUT / page).read_text(), re.S)
    assert len(examples) == 4
    for example in examples:
        start, _, end = example.partition("\n...\n")
        real = answers[language].values()
        assert any(each.startswith(start) and each.endswith(end) for each in real), example
