"""What the kernel says of hardware that the tests do not have."""

import pytest

from rankwatch.sources.gpu.messages import parse_helper_line, parse_xid
from rankwatch.sources.network import infiniband_ports


@pytest.mark.parametrize(
    ("line", "xid", "pid"),
    [
        ("NVRM: Xid (0000:3b:00): 31, Ch 00000003, engmask 00000101", 31, None),
        ("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.", 79, None),
        ("NVRM: Xid (PCI:0000:3b:00): 94, pid=7062, Contained: SM (0x1)", 94, 7062),
        ("NVRM: Xid (PCI:0000:3B:00): 31, pid=123, name=pid=5, Ch 00000008", 31, 123),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has", 79, None),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 43, pid=9, name=python", 43, 9),
        ("NVRM: Xid (PCI:0000:3b:00): 119, pid=0, name=, Timeout after 6s", 119, None),
    ],
)
def test_forms_of_an_xid(line, xid, pid):
    incident = parse_xid(line).incident
    assert (incident.pci, incident.xid, incident.pid) == ("0000:3b:00", xid, pid)


def test_severity_of_a_newer_nvlink_error():
    line = "NVRM: Xid (PCI:0000:3b:00): 145, RLW_SRC_TRACK {} XC0 i0 Link 03"
    assert parse_xid(line.format("Fatal")).incident.meaning.action
    assert not parse_xid(line.format("Nonfatal")).incident.meaning.action


def test_other_lines_are_no_xid():
    assert not parse_xid("NVRM: GPU at PCI:0000:3b:00: GPU-1b2c")
    assert not parse_xid("audit: name=NVRM: Xid (PCI:0000:3b:00): 79, x")
    assert [parse_helper_line(each) for each in (b"WARNING: stub", b"7", b"{}", b"\xff")] == [
        None
    ] * 4


def test_only_the_infiniband_ports_that_a_rank_can_be_using(tmp_path):
    ports = {
        "mlx5_0/1": "4: ACTIVE",
        "mlx5_0/2": "1: DOWN",
        "mlx5_1/1": "1: DOWN",
        "mlx5_2/1": "1: DOWN",
    }
    for name, state in ports.items():
        device, port = name.split("/")
        (verbs := tmp_path / f"infiniband_verbs/uverbs{device[-1]}").mkdir(
            parents=True, exist_ok=True
        )
        (verbs / "ibdev").write_text(f"{device}\n")
        (counters := tmp_path / f"infiniband/{device}/ports/{port}/counters").mkdir(parents=True)
        (counters.parent / "state").write_text(f"{state}\n")
        for counter, value in {"symbol_error": 3, "port_rcv_errors": 4, "link_downed": 1}.items():
            (counters / counter).write_text(f"{value}\n")
    found = infiniband_ports(
        {"/dev/infiniband/uverbs0", "/dev/infiniband/uverbs1", "/etc/x"}, tmp_path
    )
    assert [(each.name, each.up, each.state, each.errors, each.times_down) for each in found] == [
        ("mlx5_0/1", True, "active", 7, 1),
        ("mlx5_1/1", False, "down", 7, 1),
    ]
