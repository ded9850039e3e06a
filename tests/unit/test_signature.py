import pytest

from rankwatch.model.signature import normalised


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--master_port 29500", "--master_port 29731"),
        ("--dist-url=tcp://node:1234", "--dist-url=tcp://other:4321"),
        ("--output_dir /data/a --lr 1", "--output_dir /scratch/b --lr 1"),
        ("--save-dir a", "--save-dir b"),
        ("trainer.default_root_dir=a run_name=x", "trainer.default_root_dir=b run_name=y"),
        ("outputs/first", "outputs/second"),
        ("/data/2026-01-05_10-00-00/config.yaml", "/data/2026-01-06_11-30-00/config.yaml"),
        ("--local_rank=0", "--local_rank=3"),
    ],
)
def test_same_command(first, second):
    assert normalised(["python", "t.py", *first.split()]) == normalised(
        ["/env/python", "t.py", *second.split()]
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("t.py --batch-size 8", "t.py --batch-size 4"),
        ("t.py --model models/llama-7b", "t.py --model models/llama-13b"),
        ("t.py --dropout 0.1", "t.py --dropout 0.2"),
        ("t.py --max-output-length 10", "t.py --max-output-length 4000"),
        ("t.py configs/exp1.yaml", "t.py configs/exp2.yaml"),
        ("t.py --model ckpts/llama-7b", "t.py --model ckpts/llama-70b"),
        ("run_clm.py", "run_glue.py"),
        ("-m run_clm", "-m run_glue"),
    ],
)
def test_other_command(first, second):
    assert normalised(["python", *first.split()]) != normalised(["python", *second.split()])
