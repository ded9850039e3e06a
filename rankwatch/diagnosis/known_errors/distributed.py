"""Errors of the process group: its timeouts, its connections and its port."""

from rankwatch.diagnosis.known_errors.row import TRANSIENT, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

DISTRIBUTED = r"gloo|NCCL|nccl|[cC]10d|TCPStore|Dist\w+Error|[/.]distributed[/.]|monitoredBarrier"
TIMEOUT = (
    r"collective operation timeout|due to a collective timeout|watchdog got stuck for"
    r"|Timed out waiting \d+ms for|Application timeout caused pair closure|Socket Timeout"
    r"|wait timeout after|failed to pass monitoredBarrier|watchdog detected operation timeout"
)
TIMEOUT_KEYWORDS = ["timeout", "timed out", "got stuck", "monitoredbarrier"]
LOST_CONNECTION = (
    r"[Cc]onnection (?:closed|reset) by (?:remote )?peer|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|Broken pipe|[Ff]ailed to recv, got 0 bytes"
    r"|RendezvousConnectionError|Connection was likely closed"
)
LOST_CONNECTION_KEYWORDS = ["connection", "remote", "was aborted", "broken pipe", "got 0 bytes"]

ROWS = [
    KnownError(
        "group.timeout",
        TIMEOUT_KEYWORDS,
        example="RuntimeError: [../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] "
        "Timed out waiting 5000ms for recv operation to complete",
        near_miss="TimeoutError: The read operation timed out",
        pattern=TIMEOUT,
        unless=["torchelastic/role_info", "torchelastic/assigned_ranks"],
        cause="collective_timeout",
        in_chain=True,
        in_group=True,
        effect_in="any process",
    ),
    KnownError(
        "group.connection_closed",
        LOST_CONNECTION_KEYWORDS,
        example="RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] "
        "Connection closed by peer [10.0.0.2]:41234",
        near_miss="ConnectionResetError: [Errno 104] Connection reset by peer",
        pattern=LOST_CONNECTION,
        cause="peer_lost",
        summary=msg("failed because it lost its connection to another rank."),
        advice=msg("Read the output of the job's other ranks, or try `rankwatch why --hosts`."),
        in_chain=True,
        in_group=True,
        effect_in="any process",
    ),
    KnownError(
        "group.size_mismatch",
        ["op.preamble.length", "detected mismatch between collectives"],
        example="RuntimeError: [enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. "
        "2000 vs 4",
        near_miss="RuntimeError: Detected mismatch between the tokenizer and the model",
        cause="hang_mismatch",
        summary=msg("the ranks' collectives do not match"),
        quotes=True,
        advice=msg(
            "Every rank must call the same collectives, in the same order and with the same "
            "sizes. Look for code that only one rank runs, such as an evaluation or a metric. "
            "TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call."
        ),
        in_chain=True,
    ),
    KnownError(
        "port.in_use",
        ["eaddrinuse", "address already in use"],
        example="torch.distributed.DistNetworkError: The server socket has failed to listen on any "
        "local network address. port: 29500, useIpv6: 0, code: -98, name: EADDRINUSE, message: "
        "address already in use",
        near_miss="OSError: [Errno 99] Cannot assign requested address",
        advice=msg(
            "Another process is using the port, often an earlier run that is still running. Stop "
            "it, or choose another port with --master-port (torchrun --standalone picks a free "
            "one)."
        ),
        retry=TRANSIENT,
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "group.connection_failed",
        [
            "no route to host",
            "host is down",
            "host is unreachable",
            "connection refused",
            "connection timed out",
        ],
        example="torch.distributed.DistNetworkError: No route to host",
        near_miss="OSError: [Errno 113] No route to host",
        avoid_node=NODE_UNKNOWN,
        in_group=True,
        effect_in="any process",
    ),
    KnownError(
        "rendezvous.lost",
        ["rendezvousclosederror", "distnetworkerror"],
        example="torch.distributed.elastic.rendezvous.api.RendezvousClosedError: closed",
        near_miss="torch.distributed.elastic.rendezvous.api.RendezvousStateError: The state is "
        "corrupt.",
        avoid_node=NODE_UNKNOWN,
        effect_in="launcher",
    ),
]
