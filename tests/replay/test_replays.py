"""Real failures, recorded as bundles and diagnosed again. scripts/replay shows what changed."""

import pytest

from support import replays


@pytest.mark.parametrize("name", replays.names())
def test_report_is_as_expected(name):
    difference = replays.difference(name, replays.as_text(replays.replay(name)))
    assert not difference, "\n".join([*difference, "If that is right: scripts/replay --update"])


def test_every_expected_report_has_its_bundle():
    assert sorted(file.stem for file in replays.EXPECTED.iterdir()) == replays.names()
