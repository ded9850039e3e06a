"""Errors that NCCL and gloo report about a socket or InfiniBand.

Those with `effect_in` are also what a dead peer leads to. The others lie in the rank's own node.
"""

from rankwatch.diagnosis.known_errors.row import KnownError
from rankwatch.model.messages import msg

_NCCL_FAILED = (
    "torch.distributed.DistBackendError: ncclSystemError: System call (e.g. socket, malloc) or "
    "external library call failed or device error. Last error: "
)
_COMPLETION = "NCCL WARN NET/IB : Got completion from peer 10.0.0.3<41234> with "
_COMPLETION_KEYWORDS = ["got completion from peer", "got completion with error"]
_PEER_AND_STATUS = r"Got completion (?:from peer \S+ )?with (?:status=|error )[\w()]+"
_TRANSFER_FAILED = msg("an InfiniBand transfer failed")
_VERBS_CALL = r"Call to ibv_\w+ failed[^\n,]{0,60}"


def nccl_error(reason: str) -> str:
    """Return an example of how PyTorch passes on NCCL's last warning."""
    return _NCCL_FAILED + reason


def _with_status(numbers: str) -> str:
    """The form of the status has changed twice: "error 12", "status=12", "status=NAME(12)"."""
    status = r"from peer \S+ with (?:status=(?:\w+\()?|error )|with error "
    return rf"Got completion (?:{status})(?:{numbers})\b"


ROWS = [
    KnownError(
        "group.unreachable",
        ["connect to "],
        example=nccl_error("Connect to 10.0.0.3<41234> failed : No route to host"),
        near_miss="NCCL INFO socketPollConnect: connect to 10.0.0.3<41234> returned Connection "
        "refused, retrying (1/34) after sleep for 100 msec",
        pattern=r"[Cc]onnect to \S+<\d+> ?(?:failed|: |returned [\w ]+, exceeded error retry)",
        cause="network_error",
        summary=msg("NCCL could not connect to another rank"),
        quotes=True,
        quote=r"[Cc]onnect to \S+<\d+> [^\n,]{0,60}",
        advice=msg(
            "If that address is not on the network between the nodes (docker0, for example), set "
            "NCCL_SOCKET_IFNAME to the right interface. Otherwise check the firewall and the "
            "other rank's output: a dead rank causes the same error."
        ),
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "network.ib_no_answer",
        _COMPLETION_KEYWORDS,
        example=_COMPLETION + "status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0)",
        near_miss=_COMPLETION + "status=1 opcode=129 len=0 vendor err 104 (Recv)",
        pattern=_with_status("12"),
        cause="network_error",
        summary=_TRANSFER_FAILED,
        quotes=True,
        quote=_PEER_AND_STATUS,
        advice=msg(
            "Status 12 means that the other rank did not answer. Read its output first: it may "
            "have died. Then check the links with ibstat, NCCL_IB_HCA and, on RoCE, "
            "NCCL_IB_GID_INDEX. On a busy network, raise NCCL_IB_TIMEOUT."
        ),
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "network.ib_protection",
        _COMPLETION_KEYWORDS,
        example=_COMPLETION + "status=IBV_WC_LOC_PROT_ERR(4) opcode=IBV_WC_SEND(0) vendor_err=81",
        near_miss=_COMPLETION + "status=5 opcode=4 len=4 vendor err 244 (Recv)",
        pattern=_with_status("4"),
        cause="network_error",
        summary=_TRANSFER_FAILED,
        quotes=True,
        quote=_PEER_AND_STATUS,
        advice=msg(
            "Status 4 means that this node's adapter was not allowed to use a buffer. A common "
            "cause is GPUDirect RDMA with PCIe ACS or the IOMMU turned on. Set "
            "NCCL_NET_GDR_LEVEL=LOC to test without GPUDirect RDMA."
        ),
        in_chain=True,
    ),
    KnownError(
        "network.ib_flushed",
        _COMPLETION_KEYWORDS,
        example=_COMPLETION + "status=IBV_WC_WR_FLUSH_ERR(5) opcode=IBV_WC_SEND(0)",
        near_miss=_COMPLETION + "status=10 opcode=5 len=5 vendor err 136 (Send)",
        pattern=_with_status("5"),
        cause="network_error",
        summary=_TRANSFER_FAILED,
        quotes=True,
        quote=_PEER_AND_STATUS,
        advice=msg(
            "Status 5 only means that the connection had already failed. Look for an earlier NCCL "
            "WARN in the output of both ranks, and check the links with ibstat. A dead rank "
            "causes the same error."
        ),
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "network.ib_failed",
        _COMPLETION_KEYWORDS,
        example=_COMPLETION + "status=IBV_WC_REM_ACCESS_ERR(10) opcode=IBV_WC_SEND(0)",
        near_miss="NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB eth0:10.0.0.2<0>",
        pattern=_with_status(r"[1-9]\d?"),
        cause="network_error",
        summary=_TRANSFER_FAILED,
        quotes=True,
        quote=_PEER_AND_STATUS,
        advice=msg(
            "Read the other rank's output first: a dead rank causes the same error. Then run "
            "ibstat on both nodes, and check that NCCL_IB_HCA names the right adapters. Set "
            "NCCL_IB_DISABLE=1 to test without InfiniBand."
        ),
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "network.ib_locked_memory",
        ["call to ibv_reg_mr", "call to ibv_create_"],
        example=nccl_error("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"),
        near_miss=nccl_error("Call to ibv_reg_mr_iova2 failed with error Bad address"),
        pattern=r"Call to ibv_(?:reg_mr\w*|create_[cq][qp]) failed"
        r"(?: with error Cannot allocate memory|\s*$|\n)",
        cause="network_error",
        summary=msg("NCCL could not set up InfiniBand"),
        quotes=True,
        quote=_VERBS_CALL,
        advice=msg(
            "InfiniBand needs locked memory, and the limit is most likely too low. Check that "
            "`ulimit -l` inside the job says unlimited (docker run --ulimit memlock=-1; Slurm: "
            "--propagate=NONE)."
        ),
        in_chain=True,
    ),
    KnownError(
        "network.ib_setup",
        ["call to ibv_"],
        example=nccl_error("Call to ibv_modify_qp failed with 101 Network is unreachable"),
        near_miss="NCCL INFO Call to ibv_modify_qp failed with 110 Connection timed out, on dev "
        "mlx5_0:1, retrying 1/34 after 100 msec of sleep",
        pattern=r"Call to ibv_(?:modify_qp|reg_\w+|create_\w+) failed",
        unless=["retrying"],
        cause="network_error",
        summary=msg("NCCL could not set up InfiniBand"),
        quotes=True,
        quote=_VERBS_CALL,
        advice=msg(
            "Check with ibstat that NCCL_IB_HCA names only active adapters of one network, and on "
            "RoCE check NCCL_IB_GID_INDEX. Set NCCL_IB_DISABLE=1 to test without InfiniBand."
        ),
        in_chain=True,
        effect_in="any process",  # on RoCE, ibv_modify_qp asks for the peer's address
    ),
    KnownError(
        "network.no_interface",
        ["no socket interface found", "net/socket : no interface found"],
        example=nccl_error("Bootstrap : no socket interface found"),
        near_miss="NCCL INFO NET/IB : No device found.",
        cause="network_error",
        summary=msg("NCCL found no network interface"),
        quotes=True,
        quote=r"(?:Bootstrap|NET/Socket) : no (?:socket )?interface found",
        advice=msg(
            "Set NCCL_SOCKET_IFNAME to an interface that `ip addr` shows on every node, inside "
            "the container if there is one, or unset it."
        ),
        in_chain=True,
    ),
    KnownError(
        "network.gloo_no_address",
        ["unable to find address for", "unable to find interface for"],
        example="RuntimeError: [enforce fail at /pytorch/third_party/gloo/gloo/transport/tcp/"
        "device.cc:84] ifa != nullptr. Unable to find address for: eth7",
        near_miss="LookupError: Unable to find address for customer 1207",
        cause="network_error",
        summary=msg("gloo found no network interface"),
        quotes=True,
        quote=r"Unable to find (?:address|interface) for:? \S+",
        advice=msg(
            "Set GLOO_SOCKET_IFNAME to an interface that `ip addr` shows with an address on every "
            "node, inside the container if there is one."
        ),
        in_chain=True,
        in_group=True,
    ),
    KnownError(
        "network.gloo_connect",
        ["connectfullmesh failed", "gloo/transport/tcp"],
        example="RuntimeError: Gloo connectFullMesh failed with [/pytorch/third_party/gloo/gloo/"
        "transport/tcp/pair.cc:152] timed out connecting: SO_ERROR: Connection refused, "
        "remote=[127.0.1.1]:41234",
        near_miss="RuntimeError: Gloo connectFullMesh failed with [/pytorch/third_party/gloo/gloo/"
        "transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:41234",
        pattern=r"connectFullMesh failed|gloo/transport/tcp/\S+ connect \[",
        unless=["by peer", "wait timeout", "socket timeout", "got 0 bytes", "broken pipe"],
        cause="network_error",
        summary=msg("gloo could not connect to another rank"),
        quotes=True,
        quote=r"connect \[[^\n]*|(?:SO_ERROR|timed out connecting|Connect timeout)[^\n]*",
        advice=msg(
            "Set GLOO_SOCKET_IFNAME to the interface between the nodes, and check the firewall. "
            "By default a rank uses the address of its host name, which may be 127.0.1.1 or on "
            "the wrong network. A dead rank causes the same error."
        ),
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "network.socket_failed",
        ["call to recv from", "call to send to"],
        example=nccl_error(
            "socketProgressOpt: Call to recv from 10.0.0.3<41234> failed : Connection timed out"
        ),
        near_miss=nccl_error(
            "socketProgressOpt: Call to recv from 10.0.0.3<41234> failed : Connection reset by peer"
        ),
        pattern=r"Call to (?:recv from|send to) \S+<\d+> failed : "
        r"(?:Connection timed out|No route to host|Network is \w+)",
        cause="network_error",
        summary=msg("NCCL's connection to another rank failed"),
        quotes=True,
        quote=r"Call to (?:recv from|send to) \S+ failed : [\w ]{1,24}",
        advice=msg(
            "The other rank stopped answering. First check that its node is up. Then check the "
            "network between the two nodes, and that NCCL_SOCKET_IFNAME names the right interface."
        ),
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "network.libfabric",
        ["net/ofi "],
        example=nccl_error("NET/OFI Request 0x7f00 completed with error. RC: 5. Error: 10"),
        # The plugin warns so at the start wherever it finds no device, and NCCL uses another.
        near_miss="NCCL WARN NET/OFI aws-ofi-nccl initialization failed",
        pattern=r"Last error:\s*NET/OFI |NET/OFI Request \S+ completed with error",
        cause="network_error",
        summary=msg("NCCL's libfabric plugin failed"),
        quotes=True,
        quote=r"NET/OFI [^\n]{0,200}",
        advice=msg(
            "Read the other nodes' output first: a dead rank causes the same error. Then check "
            "the adapters with fi_info, and run with NCCL_DEBUG=INFO and FI_LOG_LEVEL=warn."
        ),
        in_chain=True,
        effect_in="any process",
    ),
]
