"""Every parser of what a job or a person wrote gives a sound value or a clear refusal.

Libraries are in test_native_code.py, and bundles in test_bundles.py.
"""

import json
import subprocess
import sys
from pathlib import Path

import msgpack
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.cli.hosts.names import parse_hostfile
from rankwatch.model.errors import BadRequest
from rankwatch.model.events import Executed
from rankwatch.model.masking import mask_output
from rankwatch.model.process import Process, ProcessKey
from rankwatch.model.record import to_plain
from rankwatch.model.settings import RANGES
from rankwatch.render.answer import render_answer
from rankwatch.render.page import render_page
from rankwatch.sources import proc
from rankwatch.sources.config import parse_settings
from rankwatch.sources.gpu.messages import parse_helper_line, parse_xid
from rankwatch.sources.kernel_log import OomLogParser, kernel_message
from rankwatch.sources.output import Mark, Tail, describe_output
from rankwatch.sources.streams.transcribing import statuses_told, transcribe
from rankwatch.tracking.launchers import KEPT_VARIABLES, rank_values
from support.logs import SAMPLES, explain
from support.machine import CHECKOUT
from support.pages import Page
from support.strategies import PLAIN, damaged

LOGS = st.sampled_from(sorted(SAMPLES.glob("*.log"))).map(Path.read_bytes)
SETTINGS = (CHECKOUT / "docs/operating.md").read_bytes().split(b"```toml\n")[1].split(b"```")[0]
HOSTFILE = b"# nodes\ngpu[01-04] slots=8\nlogin1:4\n10.0.0.7\nr[1-2]n[1,3]\n"
KERNEL = [
    b"memory: usage 204800kB, limit 204800kB, failcnt 31",
    b"oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=/,mems_allowed=0,"
    b"oom_memcg=/a.slice,task_memcg=/a.slice/b,task=python,pid=812,uid=1000",
    b"Memory cgroup out of memory: Killed process 812 (python) total-vm:1kB",
    b"NVRM: Xid (PCI:0000:3b:00): 79, pid=812, GPU has fallen off the bus.",
]
SECRET = "hf_" + "Zq7" * 12


def assert_can_be_stored(value):
    plain = to_plain(value)
    assert repr(msgpack.unpackb(msgpack.packb(plain))) == repr(plain)


def assert_one_line(refusal, path):
    assert path in str(refusal)
    assert str(refusal).isprintable()


@given(damaged(LOGS))
def test_launchers_log(tmp_path, content):
    try:
        report = explain(tmp_path, content)
    except BadRequest as refusal:
        return assert_one_line(refusal, "job.log")
    if report:
        assert render_answer(report).replace("\n", "").isprintable()
        assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["root_cause"]
        Page(render_page(report, "1")).assert_inert()
    return None


@given(damaged(LOGS), st.booleans())
def test_output_of_a_job(content, cut):
    tail = Tail(content, [Mark(0, 1, "unknown")], cut)
    transcript = transcribe(tail)
    tracebacks = [each.traceback for each in transcript.printouts]
    assert_can_be_stored([describe_output(tail, tail), tracebacks, statuses_told(tail)])


@given(damaged(st.just(SETTINGS)))
def test_settings(content):
    try:
        settings = parse_settings(content, "config.toml")
    except BadRequest as refusal:
        assert_one_line(refusal, "config.toml line ")
    else:
        assert all(low <= getattr(settings, key) <= high for key, (low, high) in RANGES.items())


@given(damaged(st.just(HOSTFILE)))
def test_hostfile(content):
    try:
        names = parse_hostfile(content, "hosts")
    except BadRequest as refusal:
        assert_one_line(refusal, "hosts")
    else:
        assert all(name.isprintable() and name[0] != "-" and " " not in name for name in names)


@given(st.lists(damaged(st.sampled_from(KERNEL)) | st.sampled_from(KERNEL), max_size=4))
def test_kernel_log(lines):
    parser = OomLogParser()
    for line in lines:
        message = kernel_message(b"3,1,1,-;" + line[:1024])  # the kernel's longest
        entry = parser.parse(message)
        assert not entry or "Killed process" in message
        assert_can_be_stored([entry, parse_xid(message)])


@given(st.binary() | PLAIN.map(lambda each: json.dumps(each, default=repr).encode()))
def test_what_the_gpu_library_prints_itself(line):
    assert parse_helper_line(line) is None


@given(
    st.dictionaries(
        st.sampled_from(sorted(KEPT_VARIABLES)),
        st.sampled_from([b"0", b"1", b"8"]) | damaged(st.just(b"2")),
        min_size=8,
        max_size=30,
    ),
    damaged(st.just(b"python\0-m\0train\0--token\0abc")),
)
def test_variables_and_command(values, arguments):
    raw = b"\0".join([b"HOME=/root", *(f"{k}=".encode() + v for k, v in values.items())])
    variables = proc.parse_variables(raw, KEPT_VARIABLES)
    assert variables.keys() <= KEPT_VARIABLES
    process = Process(ProcessKey(2, 1), 0, "python", "python")
    event = Executed(process, [], proc.parse_command(arguments), variables)
    assert all(each.rank >= 0 for each in rank_values(event))
    assert_can_be_stored([event, rank_values(event)])


@given(st.text(), st.sampled_from([" ", "=", "\n", "'", "\x1b[0m", ":"]), st.text())
def test_token_is_masked_among_any_text(before, separator, after):
    assert SECRET[3:] not in mask_output(f"{before}{separator}{SECRET} {after}")


RENAMING = """
import sys
for name in sys.stdin:
    with open("/proc/self/comm", "wb") as comm:
        comm.write(bytes.fromhex(name))
    print(flush=True)
"""


def test_name_of_a_process_cannot_shift_its_fields():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-Sc", RENAMING], **pipes) as child:
        true = proc.process(proc.stat(child.pid))

        @given(damaged(st.sampled_from([b"a) Z 1 2 3", b"\nUid:\t7\t7", b"\nNSpid:\t9", b"(("])))
        def rename(name):
            child.stdin.write(name[:15].hex().encode() + b"\n")
            child.stdout.readline()
            found = proc.stat(child.pid)
            assert (found.exited, proc.process(found).replace(comm=true.comm)) == (False, true)

        rename()
