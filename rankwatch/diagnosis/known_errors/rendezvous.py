"""Errors of ranks and launchers that never met.

A store that is lost or times out later on is a matter of distributed.py.
"""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NOT_THE_NODE
from rankwatch.model.messages import msg

_NEVER_MET = msg("the rendezvous failed")
_START_THEM_ALL = msg(
    "Some ranks did not join in time. Check that every node has started, with the same "
    "MASTER_ADDR, MASTER_PORT and world size, and read the output of the missing ones."
)

ROWS = [
    KnownError(
        "rendezvous.unknown_host",
        ["cannot be retrieved (gai error"],
        example="torch.distributed.DistNetworkError: The IPv4 network addresses of (head-0, 29500) "
        "cannot be retrieved (gai error: -2 - Name or service not known).",
        # PyTorch tries IPv6 first, and warns like this wherever a name has only an IPv4 address.
        near_miss="[c10d] The IPv6 network addresses of (head-0, 29500) cannot be retrieved "
        "(gai error: -2 - Name or service not known).",
        pattern=r"The (?:IPv4 )?network addresses of \([^()]*\) cannot be retrieved \(gai error",
        cause="rendezvous_failed",
        summary=_NEVER_MET,
        quotes=True,
        quote=r"The (?:IPv4 )?network addresses of \([^()]*\) cannot be retrieved",
        advice=msg(
            "This node cannot resolve the host name. Test the name with `getent hosts`, and set "
            "MASTER_ADDR or --rdzv-endpoint to an IP address or a name that every node can "
            "resolve."
        ),
        in_chain=True,
        effect_in="any process",  # a pod's name goes with the pod
    ),
    KnownError(
        "rendezvous.unreachable",
        [
            "client socket has timed out",
            "connect to any network address of",
            "connect() timed out. orig",
        ],
        example="torch.distributed.DistNetworkError: The client socket has timed out after 60000ms "
        "while trying to connect to (10.0.0.1, 29400).",
        near_miss="[c10d] The client socket has failed to connect to [localhost]:29500 (errno: 99 "
        "- Cannot assign requested address).",
        cause="rendezvous_failed",
        summary=_NEVER_MET,
        quotes=True,
        quote=r"The client socket has (?:timed out after|failed to connect to any)"
        r"[^()\n]*(?:\([^()]*\))?",
        advice=msg(
            "Nothing answered at that address. Check that the first node has started, that "
            "MASTER_ADDR and MASTER_PORT (or --rdzv-endpoint) point to it, that `getent hosts` "
            "finds that name, and that no firewall blocks the port."
        ),
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "rendezvous.ranks_missing",
        ["seconds waiting for clients"],
        example="torch.distributed.DistStoreError: Timed out after 901 seconds waiting for "
        "clients. 1/2 clients joined.",
        near_miss="torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /step/7",
        cause="rendezvous_failed",
        summary=_NEVER_MET,
        quotes=True,
        quote=r"Timed out after \d+ seconds waiting for clients\.(?: \d+/\d+ clients joined)?",
        advice=_START_THEM_ALL,
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "rendezvous.barrier_timeout",
        ["in store based barrier on rank"],
        example="RuntimeError: Timed out initializing process group in store based barrier on "
        "rank: 0, for key: store_based_barrier_key:1 (world_size=8, worker_count=4, "
        "timeout=0:30:00)",
        near_miss="Waiting in store based barrier to initialize process group for rank: 0, key: "
        "store_based_barrier_key:1 (world_size=8, worker_count=4, timeout=0:30:00)",
        cause="rendezvous_failed",
        summary=msg("not all ranks joined its process group"),
        quotes=True,
        quote=r"world_size=\d+, \w+=\d+, timeout=[\d:]+",
        advice=_START_THEM_ALL,
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "rendezvous.nodes_missing",
        ["rendezvoustimeouterror"],
        example="torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
        near_miss="The node 'gpu1_77_0' has failed to send a keep-alive heartbeat to the "
        "rendezvous 'job' due to an error of type RendezvousTimeoutError.",
        unless=["due to an error of type"],
        cause="rendezvous_failed",
        summary=msg("timed out waiting for the other nodes to join the rendezvous."),
        advice=msg(
            "Fewer nodes joined than --nnodes asks for. Check that torchrun has started on each "
            "one, with the same --rdzv-id and --rdzv-endpoint. For slow starts, raise "
            "join_timeout in --rdzv-conf."
        ),
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "rendezvous.agents_missing",
        ["torchelastic/role_info", "torchelastic/assigned_ranks"],
        example="torch.distributed.DistStoreError: wait timeout after 900000ms, keys: "
        "/none/torchelastic/role_info/0, /none/torchelastic/role_info/1",
        near_miss="torch.distributed.DistStoreError: wait timeout after 300000ms, keys: "
        "/none/torchelastic/agent/terminal_state/last_member",
        cause="rendezvous_failed",
        summary=msg("timed out waiting for the other nodes, so the rendezvous failed."),
        advice=msg(
            "Check that torchrun has started on every node, each with its own --node-rank and "
            "with the same --nnodes, --master-addr and --master-port."
        ),
        in_chain=True,
        effect_in="any process",
    ),
    KnownError(
        "rendezvous.no_store",
        ["connection", "timeout", "timed out", "name or service", "name resolution"],
        example="torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The "
        "connection to the C10d store has failed. See inner exception for details.",
        near_miss="torch.distributed.elastic.rendezvous.api.RendezvousStateError: It is corrupt.",
        # Only the first connection to the store is made from there.
        stack=r"/rendezvous/registry\.py|^\S*/distributed/rendezvous\.py",
        example_stack=["/venv/site-packages/torch/distributed/elastic/rendezvous/registry.py"],
        unless=["already in use"],
        cause="rendezvous_failed",
        summary=msg("could not connect to the rendezvous."),
        advice=msg(
            "Check that the first node has started and is still running, that MASTER_ADDR or "
            "--rdzv-endpoint points to it, and that no firewall blocks the port."
        ),
        effect_in="any process",
        in_chain=True,
    ),
    KnownError(
        "rendezvous.variable_not_set",
        ["rendezvous: environment variable"],
        example="ValueError: Error initializing torch.distributed using env:// rendezvous: "
        "environment variable MASTER_ADDR expected, but not set",
        near_miss="ValueError: The environment variable DATA_DIR is not set",
        cause="rendezvous_failed",
        summary=_NEVER_MET,
        quotes=True,
        quote=r"environment variable \w+ expected, but not set",
        advice=msg(
            "Start the script with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT "
            "for every process."
        ),
        retry=MISTAKE,
        avoid_node=NOT_THE_NODE,
    ),
]
