import pytest

from rankwatch.diagnosis.activity import phase_of
from rankwatch.model.report import Frame, Phase

PACKAGES = "/env/lib/python3.12/site-packages"


def stack(*frames):
    """Innermost first, as "file:function"; a file in a folder is a library's."""
    pairs = (each.split(":") for each in frames)
    return [Frame(f"{PACKAGES}/{file}" if "/" in file else file, 1, name) for file, name in pairs]


@pytest.mark.parametrize(
    ("frames", "phase"),
    [
        (
            [
                "torch/serialization.py:load",
                "a.py:__getitem__",
                "torch/utils/data/dataloader.py:_next_data",
            ],
            Phase("fetching data", 2),
        ),
        (
            [
                "torch/utils/data/dataloader.py:_next_data",
                "transformers/trainer.py:evaluation_loop",
            ],
            Phase("evaluating", 1),
        ),
        (["transformers/modeling_utils.py:from_pretrained", "a.py:evaluate"], Phase("loading", 0)),
        (["a.py:train_step", "a.py:validate", "a.py:train"], Phase("evaluating", 1)),
        (["a.py:forward", "transformers/trainer.py:training_step"], Phase("training", 1)),
        (["pandas/eval.py:evaluate", "a.py:validate_arguments", "a.py:load_data"], None),
    ],
)
def test_phase(frames, phase):
    assert phase_of(stack(*frames)) == phase
