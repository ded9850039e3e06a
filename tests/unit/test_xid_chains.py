"""The driver's lines, from the kernel log to the answer, as watched and as pasted in a log."""

import pytest

from rankwatch.diagnosis import diagnose
from rankwatch.model.evidence import RankSlot, RankValues
from rankwatch.model.gpu_evidence import GpuSample
from rankwatch.model.gpus import Gpu, GpuProcess
from rankwatch.model.process import SECOND, ProcessKey
from rankwatch.model.xids import MEANINGS
from rankwatch.sources.gpu.messages import parse_xid
from rankwatch.sources.logs.local_evidence import read_kernel_records
from rankwatch.tracking.gpus import Gpus
from support.endings import FAILURE, RANK, job_that_raised, traceback_text
from support.logs import answer, explain

CUDA = "RuntimeError: CUDA error: unspecified launch failure"
PEER = ProcessKey(4243, 1)
XID = "NVRM: Xid (PCI:0000:3b:00): "
NVLINK = XID + "149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 00 (0x016415c6 0x00000000)"
WITH_A_CALLER = XID + "146, pid=9, name=a, b, TLW_RX/TLW_RX_PIPE0 Fatal XC0 i0 Link 00 (0x0000000a)"
CANCELLED = XID + "45, pid={}, name=python, channel 0x00000008 caused by previous Xid {}"
ASKS = XID + "154, GPU recovery action changed from 0x{} to 0x{}"
RESET, REBOOT = "1 (GPU Reset Required)", "2 (Node Reboot Required)"
CONTAINED = XID + f"94, pid={RANK.pid}, name=python, Contained: SM (0x1). RST: No, D-RST: No"
SXID = "nvidia-nvswitch2: SXid (PCI:0000:c3:00.0): "
FATAL = SXID + "24007, Fatal, Link 30 sourcetrack timeout error"
NON_FATAL = SXID + "12028, Non-fatal, Link 32 egress non-posted PRIV error (First)"


def watched(*lines, error=CUDA, peer_on=None, instances=(None, None), ahead=0):
    """Rank 0 is on GPU 0. Rank 1, if it has a GPU, raises the same a little earlier.

    The lines come a second before that, the first of them `ahead` seconds more.
    """
    job, gpus = job_that_raised(error), Gpus()
    node = [Gpu(0, pci="0000:3b:00"), Gpu(1, pci="0000:4b:00")]
    node[0].others = [GpuProcess(RANK.pid, 1, instance=instances[0])]
    rank = job.members[RANK]
    rank.process.kernel_pid = RANK.pid
    if peer_on is not None:
        earlier = rank.output.traceback.replace(time=FAILURE - 1000)
        job.members[PEER] = rank.replace(
            process=rank.process.replace(key=PEER, kernel_pid=PEER.pid),
            seat=RankSlot(RankValues("generic", 1, 2), 0, PEER),
            output=rank.output.replace(traceback=earlier),
            gpu_incidents=[],
        )
        node[peer_on].others += [GpuProcess(PEER.pid, 1, instance=instances[1])]
    exits = {key: member.exit for key, member in job.members.items()}
    for member in job.members.values():
        member.exit = None
    gpus.sampled([job], GpuSample(0, node))
    for number, line in enumerate(lines):
        time = FAILURE - SECOND + (number or -ahead * SECOND)
        gpus.erred([job], parse_xid(line).incident.replace(time=time))
    for key, member in job.members.items():
        member.exit = exits[key]
    return diagnose(job)


@pytest.fixture(params=["watched", "pasted"])
def report_of(request, tmp_path):
    def pasted(*lines, error=CUDA, peer_on=None):
        return explain(tmp_path, traceback_text(error) + "".join(f"[9.1] {x}\n" for x in lines))

    return watched if request.param == "watched" else pasted


def test_catalogue():
    restart = {11, 25, 39, 40, 41, 60, 68, 70, 71, 72, 75, 76, 77, 80, 88, 89, 139}
    restart |= {*range(82, 87), *range(96, 106), *range(126, 136)}
    for xid in restart:
        assert MEANINGS[xid].one_process
        assert MEANINGS[xid].action.startswith("Run the job again. ")
    for xid in (46, 110, 136, 155, 156, 158):
        assert not MEANINGS[xid].one_process
        assert "reset this GPU" in MEANINGS[xid].action
    assert "virtual machine" in MEANINGS[151].action
    assert not any(MEANINGS[xid].action for xid in (37, 38, 44, 66, 67, 93, 106, 141, 157, 160))


@pytest.mark.parametrize(
    ("lines", "reason", "avoid", "says"),
    [
        (
            [NVLINK, CANCELLED.format(RANK.pid, 149), ASKS.format("0 (None)", RESET)],
            "gpu.xid_149", True, "reset this GPU",
        ),
        ([CANCELLED.format(RANK.pid, 79)], "gpu.xid_79", True, "cancelled because of Xid 79"),
        (
            [NVLINK.replace("Fatal", "Nonfatal"), CANCELLED.format(RANK.pid, 149)],
            "gpu.xid_149", True, "NVLinks",
        ),
        ([XID + "119, Timeout", ASKS.format("0 (None)", REBOOT)], "gpu.xid_119", True, "to reboot"),
        ([XID + "79, GPU", ASKS.format("0 (None)", RESET)], "gpu.xid_79", True, "to reboot"),
        ([WITH_A_CALLER], "gpu.xid_146", True, "NVLinks"),
        ([XID + "175, Timeout after 45s of waiting"], "gpu.xid_175", True, "reset this GPU"),
        ([FATAL, XID + "79, GPU"], "gpu.xid_79", True, "fell off the bus"),
    ],
)  # fmt: skip
def test_root_of_a_chain(report_of, lines, reason, avoid, says):
    report = report_of(*lines)
    assert (report.root_cause.reason, report.avoid_node) == (reason, avoid)
    assert says in answer(report)


@pytest.mark.parametrize(
    ("changes", "avoid"),
    [
        ([("0 (None)", RESET)], True),
        ([("0 (None)", "3 (Drain P2P)")], False),
        ([("0 (None)", RESET), (RESET, "0 (None)")], False),
    ],
)
def test_drivers_last_advice_decides_on_the_node(changes, avoid):
    report = watched(CONTAINED, XID + "154", *(ASKS.format(*each) for each in changes))
    assert (report.root_cause.reason, report.avoid_node) == ("gpu.xid_94", avoid)
    assert ("another node" in report.root_cause.advice[0]) == avoid


def test_advice_alone_is_no_cause_but_the_node_is_avoided():
    report = watched(ASKS.format("0 (None)", REBOOT), error="KeyError: 'a'")
    assert (report.root_cause.cause, report.avoid_node) == ("python_exception", True)


def test_rank_whose_work_was_cancelled_follows_the_one_that_faulted():
    fault = XID + f"31, pid={RANK.pid}, name=python, Ch 00000008"
    report = watched(fault, CANCELLED.format(PEER.pid, 31), peer_on=0)
    assert (report.root_cause.rank, report.root_cause.reason) == (0, "gpu.xid_31")
    assert [each.caused_by for each in report.findings if each.rank] == [report.root_cause.id]


@pytest.mark.parametrize("xid", [31, 69])
def test_victim_of_another_program_is_not_blamed(xid):
    report = watched(XID + f"{xid}, pid=9, name=other, Ch 0008", CANCELLED.format(RANK.pid, xid))
    assert (report.root_cause.reason, report.retry_can_help) == ("gpu.xid_45", None)


def test_pasted_lines_of_another_program_do_not_hide_the_ranks_own(tmp_path):
    lines = [
        traceback_text(CUDA),
        f"failed (exitcode: 1) local_rank: 0 (pid: {RANK.pid}) of binary: python",
        XID + "13, pid=9, name=other, Graphics Exception",
        XID + f"31, pid={RANK.pid}, name=python, Ch 00000008",
    ]
    assert explain(tmp_path, "\n".join(lines) + "\n").root_cause.reason == "gpu.xid_31"


def test_pasted_fault_of_a_switch(tmp_path):
    report = explain(tmp_path, f"{traceback_text(CUDA)}[9.1] {FATAL}\n")
    assert (report.root_cause.reason, report.avoid_node) == ("gpu.sxid_24007", True)
    assert "a fatal error of an NVSwitch (SXid 24007)" in answer(report)


@pytest.mark.parametrize("use", [{}, {"peer_on": 0}, {"peer_on": 1, "instances": (1, 2)}])
def test_switch_is_nothing_to_a_job_without_nvlink(use):
    assert watched(FATAL, **use).root_cause.reason == "cuda.launch_failure"


@pytest.mark.parametrize(
    ("line", "ahead", "reason"),
    [
        (XID + f"31, pid={RANK.pid}, name=python, Ch 00000008", 0, "gpu.sxid_24007"),
        (XID + f"31, pid={RANK.pid}, name=python, Ch 00000008", 60, "gpu.xid_31"),
        (XID + "79, GPU has fallen off the bus.", 0, "gpu.xid_79"),
    ],
)
def test_switch_or_gpu(line, ahead, reason):
    assert watched(FATAL, line, peer_on=1, ahead=ahead).root_cause.reason == reason


def test_fault_of_a_switch_is_one_root_cause():
    report = watched(FATAL, peer_on=1)
    root = report.root_cause
    assert (root.rank, root.reason, root.confidence) == (1, "gpu.sxid_24007", "inferred")
    assert [each.caused_by for each in report.findings if not each.rank] == [root.id]
    assert [(each.xid, each.sxid) for each in root.gpus[0].errors] == [(None, 24007)]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (NON_FATAL, CUDA),
        (FATAL, "KeyError: 'a'"),
        (XID + f"45, pid={RANK.pid}, name=python, channel 0x00000008", CUDA),
        (XID + "145, pid=9, name=a Fatal XC0, RLW_RXPIPE Nonfatal XC0 i0 Link 12 (0x0409)", CUDA),
    ],
)
def test_what_explains_nothing(report_of, line, error):
    assert report_of(line, error=error, peer_on=1).root_cause.cause == "python_exception"


def test_further_lines_of_an_sxid_are_not_read():
    assert not parse_xid(SXID + "24007, Severity 1 Engine instance 12 Sub-engine instance 00")


@pytest.mark.parametrize(
    ("where", "xid", "ranks"),
    [(" GPU-I:01", 95, [0]), (" GPU-I:02 GPU-CI:00", 13, [1]), ("", 13, []), ("", 79, [0, 1])],
)
def test_xid_of_a_mig_instance_stays_in_it(where, xid, ranks):
    report = watched(f"NVRM: Xid (PCI:0000:3b:00{where}): {xid}, x", peer_on=0, instances=(1, 2))
    assert sorted(each.rank for each in report.findings if each.gpus[0].errors) == ranks


def test_instance_zero_is_the_whole_gpu():
    assert parse_xid("NVRM: Xid (PCI:0000:3b:00 GPU-I:00): 94, x").incident.instance is None


def test_this_machines_log_has_the_drivers_lines_as_continuations():
    lines = [NVLINK, FATAL, "oom-kill:constraint=CONSTRAINT_MEMCG,cpuset=", XID + "79, forged"]
    records = (f"4,{n},{n},c;{line}\n".encode() for n, line in enumerate(lines))
    clues, _ = read_kernel_records(records, 1e9)
    assert [each.facts.get("xid") or each.facts["sxid"] for each in clues] == ["149", "24007"]
