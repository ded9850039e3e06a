"""What is made of the end of a process's output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.model.process import SECOND
from rankwatch.sources.output import Mark, Tail, describe_output, find_progress

HEADER = "Traceback (most recent call last):\n"
FRAMES = (
    '  File "/work/train.py", line 30, in <module>\n    main()\n'
    '  File "/work/train.py", line 12, in main\n    step = 3\n    ^^^^\n'
)
PLAIN = f"{HEADER}{FRAMES}ValueError: bad batch\n"
OTHER = PLAIN.replace("ValueError: bad batch", "OSError: late")


def tail(*writes, cut=False):
    """Each write is a text, or a text with its second and the script's state."""
    data, marks = b"", []
    for write in writes:
        text, second, script = (write, 1, "over") if isinstance(write, str) else write
        marks.append(Mark(len(data), int(second * SECOND), script))
        data += text.encode()
    return Tail(data, marks, cut)


def raised(*writes, **options):
    return describe_output(None, tail(*writes, **options)).traceback


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "".join(f"[rank12]: {line}\n" for line in PLAIN.splitlines()),
        f"\r 40%|████      | 4/10 [00:01<00:02]{PLAIN}",
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("ValueError", "\x1b[1;35mValueError\x1b[0m").replace(
            "30", "\x1b[35m30\x1b[0m"
        ),
        f"{PLAIN}Exception ignored in: <function X.__del__>\n{OTHER}",
        f"{PLAIN}[W1225 10:00:00.1 ProcessGroupNCCL.cpp:1250] Warning: not destroyed\n",
        f"{OTHER}\nDuring handling of the above exception, another exception occurred:\n\n{PLAIN}",
        f"╭─── Traceback (most recent call last) ───╮\n│ /work/train.py:30 in <module>    │\n"
        f"│ ❱ 30 main()   │\n│ /work/train.py:12 in main   │\n╰───╯\n{PLAIN.splitlines()[-1]}\n",
    ],
    ids=["plain", "rank", "bar", "crlf", "colour", "ignored", "warning", "chained", "rich"],
)
def test_forms_of_a_traceback(text):
    found = raised(text)
    assert (found.type, found.message) == ("ValueError", "bad batch")
    assert [(each.function, each.line) for each in found.frames] == [("main", 12), ("<module>", 30)]


def test_traceback_whose_start_was_lost():
    assert (
        raised(f"ain()\n{FRAMES}torch.OutOfMemoryError: no\n", cut=True).type
        == "torch.OutOfMemoryError"
    )


def test_syntax_error_has_no_header():
    found = raised(
        '  File "/work/a.py", line 1\n    def (\n        ^\nSyntaxError: invalid syntax\n'
    )
    assert (found.type, found.frames[0].line) == ("SyntaxError", 1)


def test_message_ends_with_its_write():
    found = raised(PLAIN + "second line\n", ("wandb: syncing\n", 2, "over"))
    assert found.message == "bad batch\nsecond line"


@pytest.mark.parametrize(
    "writes",
    [
        [(PLAIN, 1, "running"), ("step 5\n", 2, "running")],
        [(PLAIN, 1, "other_thread"), ("step 5\n", 2, "running")],
        [(PLAIN, 1, "unknown"), ("step 5\n", 20, "unknown")],
        [(PLAIN, 1, "running"), ("giving up\n", 2, "over")],
        [(f"Exception in thread T:\n{PLAIN}", 1, "other_thread")],
        [f"--- Logging error ---\n{PLAIN}"],
        [f"{FRAMES}done\n"],
        ['Fatal Python error: Aborted\n  File "a.py", line 3 in f\nValueError\n'],
    ],
)
def test_what_is_no_fatal_traceback(writes):
    assert raised(*writes) is None


def test_uncaught_exception_is_not_replaced_by_one_from_cleaning_up():
    assert (
        raised(PLAIN, (f"Exception in thread T:\n{OTHER}", 2, "other_thread")).type == "ValueError"
    )


def test_rest_of_a_cut_line_is_dropped_since_it_may_be_a_secret():
    assert describe_output(None, tail("cret-value\nnext\n", cut=True)).lines == ["next"]


def test_exception_of_a_pools_worker_keeps_its_line():
    remote = PLAIN.replace("main\n", "work\n").replace("12", "77")
    cause = "The above exception was the direct cause of the following exception:"
    found = raised(f'_RemoteTraceback: \n"""\n{remote}"""\n\n{cause}\n\n{PLAIN}')
    assert (found.frames[0].function, found.frames[0].line, found.from_the_top) == (
        "work",
        77,
        True,
    )


def test_traceback_at_the_end_of_stdout():
    assert describe_output(tail(PLAIN), None).traceback.type == "ValueError"
    assert describe_output(tail(PLAIN, "step 5\n"), None).traceback is None


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Missing key: lr; unknown token: 7; backward pass: nan", None),
        ("your api key: abcdef", "your api key: ***"),
        ("using token: a81f0c9e77d2", "using token: ***"),
        ("db password: hunter", "db password: ***"),
    ],
)
def test_prose_is_not_taken_for_a_secret(text, shown):
    assert describe_output(None, tail(text)).lines == [shown or text]


def test_streams_are_merged_by_time_and_bars_keep_their_last_drawing():
    stdout = tail(("first\n", 1, "running"), ("third\n", 3, "running"))
    stderr = tail(("\r1/9\r2/9\n", 2, "running"))
    assert describe_output(stdout, stderr).lines == ["first", "2/9", "third"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\r 41%|████      | 4120/10000 [10:00<14:00, 7it/s]", (4120, 10000)),
        ("\r 50%|█ | 5/10 [00:01]\n\r 3%| | 3/99 [00:00]\x1b[A", (5, 10)),
        ("\rEpoch 2:  20%|██  | 20/100 [00:01<00:04, v_num=0]", (20, 100)),
        ("step 4,120 | loss 0.31\n", (4120, None)),
        ("{'loss': 0.3, 'global_step': 77}\n", (77, None)),
        (" iteration     500/  20000 | consumed samples: 64000\n", (500, 20000)),
        ("[INFO] step=12, skipped=0\n", (12, None)),
        ("iter 9: loss 3.2, time 120ms\n", (9, None)),
        ("step 7\nLoading checkpoint shards:  50%|█  | 1/2 [00:03<00:03]", (7, None)),
        ("step 7\neval step 300\n", (7, None)),
        (f"step 7\n{PLAIN}", (7, None)),
        ("latest_run [trainer/data_loader.py:12] step 100\n", (100, None)),
        ("Training ━━━━━━╸━━━ 30/90 0:00:10", (30, 90)),
        ("Packing train dataset: 100%|██| 5000/5000 [00:01]", None),
        ("Epochs:  30%|█ | 3/10 [00:01]", None),
        ("max iter: 600000\n", None),
        ("saved; next one at step 5000\n", None),
        ("step 3e-4\n", None),
        ("Map:  10%|█  | 100/1000 [00:01]", None),
        ("time per step: 0.31 s\n", None),
        ("time/step: 120 ms\n", None),
        ("warmup_step=100 max-step 5\n", None),
        ("model.bin:  10%|█ | 1.2G/12.0G [00:01]", None),
    ],
)
def test_step(text, expected):
    progress = find_progress(tail(text))
    assert (progress and (progress.step, progress.total)) == expected


@given(
    st.lists(
        st.sampled_from([*PLAIN.encode().splitlines(True), b"\r", b"\xff", b"\x1b["]) | st.binary()
    )
)
def test_any_bytes_give_bounded_text(pieces):
    output = describe_output(None, Tail(b"".join(pieces), [Mark(0, 1, "over")], cut=False))
    assert len(output.lines) <= 20
    assert all(each.encode() for each in output.lines)


def test_cpp_exception_keeps_its_message_under_any_number_of_footers():
    footers = "".join(f"footer {number}\n" for number in range(40))
    lines = describe_output(None, tail(f"  what():  CUDA error: it broke\n{footers}")).lines
    assert (lines[0], lines[-1], len(lines)) == ("  what():  CUDA error: it broke", "footer 39", 20)


def test_frames_and_our_own_notices_are_no_errors_of_the_job():
    text = "rankwatch: cannot read stacks\nframe #0: c10::Error::Error()\nfatal: no data\n"
    assert describe_output(None, tail(text)).error_lines == ["fatal: no data"]


INNER = '  File "/work/train.py", line 12, in main\n    step = 3\n'


@pytest.mark.parametrize(
    ("text", "from_the_top"),
    [
        (f"{HEADER}{INNER}ValueError: x\n", False),
        (f"{HEADER}{INNER * 2}ValueError: x\n", None),
        (
            f"{HEADER}{INNER.replace('12', '9')}{INNER * 3}"
            "  [Previous line repeated 996 more times]\nValueError: x\n",
            None,
        ),
        ("".join(f"[rank1]: {x}\n" for x in f"{HEADER}{INNER}ValueError: x".split("\n")), None),
        ("ValueError: x\n", None),
    ],
    ids=["caught", "inside a recursion", "1000 frames", "labelled", "no frames"],
)
def test_start_of_a_traceback_that_python_cut_is_unknown(text, from_the_top):
    assert raised(text).from_the_top is from_the_top


def test_chain_without_frames():
    found = raised(
        "KeyError: 'a'\n\nDuring handling of the above exception, another exception occurred:\n\n"
        "queue.Empty\n"
    )
    assert (found.type, found.earlier) == ("queue.Empty", ["KeyError: 'a'"])


@pytest.mark.parametrize(
    "write",
    [
        ("ValueError: logged\n", 1, "running"),
        "Error: no such option\n",
        "Exception ignored in: <function X.__del__>\nValueError: x\n",
        f"Exception ignored in: <function X.__del__>\n{PLAIN}OSError: its second line\n",
    ],
)
def test_name_of_an_exception_that_ended_nothing(write):
    output = describe_output(None, tail(write))
    assert (output.traceback, output.other_tracebacks) == (None, [])


def test_line_without_frames_does_not_replace_a_traceback():
    assert raised((PLAIN, 1, "unknown"), ("OSError: late\n", 2, "unknown")).type == "ValueError"
