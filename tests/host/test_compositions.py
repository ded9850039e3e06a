"""A sample of the composed jobs that `scripts/bench compositions` plays by the hundred."""

import pytest

from support.compose import compose
from support.compositions import play_all


def misses(tier, numbers, launchers):
    compositions = [compose(0, number) for number in numbers]
    quick = [each for each in compositions if each.launcher in launchers]
    return "\n".join(line for grade, line in play_all(quick, tier, jobs=3) if grade != "right")


@pytest.mark.full
def test_composed_jobs_as_root(ebpf):
    assert not (lines := misses("root", range(10), ["none", "toy"])), lines


def test_composed_jobs_without_privileges():
    """Lone trainers, since two ranks that end within one poll are rightly left `unknown`."""
    assert not (lines := misses("unprivileged", range(10, 28), ["none"])), lines
