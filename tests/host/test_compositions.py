"""A sample of the composed jobs that `scripts/bench compositions` plays by the hundred."""

from support.compose import compose
from support.compositions import play_all


def misses(tier, numbers):
    compositions = [compose(0, number) for number in numbers]
    quick = [each for each in compositions if each.launcher != "torchrun"]
    return "\n".join(line for grade, line in play_all(quick, tier, jobs=3) if grade != "right")


def test_composed_jobs_as_root(ebpf):
    assert not (lines := misses("root", range(10))), lines


def test_composed_jobs_without_privileges():
    assert not (lines := misses("unprivileged", range(10, 20))), lines
