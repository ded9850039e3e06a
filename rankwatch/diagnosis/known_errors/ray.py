"""Errors of Ray's cluster and its object store."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "ray.no_cluster",
        ["could not find any running ray instance"],
        example="ConnectionError: Could not find any running Ray instance. Please specify the one "
        "to connect to by setting `--address` flag or `RAY_ADDRESS` environment variable.",
        near_miss="INFO Started a local Ray instance.",
        advice=msg(
            "No Ray cluster runs here. Start one with `ray start --head`, or set RAY_ADDRESS to "
            "the head node's address."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "ray.resources_missing",
        ["no available node types can fulfill resource request", "worker group startup timed out"],
        example="Error: No available node types can fulfill resource requests {'GPU': 8.0}.",
        near_miss="INFO Adding 1 node(s) of type gpu-worker.",
        advice=msg(
            "Ray could not give the job the CPUs or GPUs that it asks for. Compare the request "
            "with `ray status`: some nodes may not have joined, or other actors may be using the "
            "resources."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "ray.object_store_full",
        ["objectstorefullerror", "local object store is full"],
        example="ray.exceptions.ObjectStoreFullError: The local object store is full of objects "
        "that are still in scope and cannot be evicted.",
        near_miss="INFO Spilled 4096 MiB, 12 objects, write throughput 800 MiB/s.",
        advice=msg(
            "Ray's object store is full of objects that are still in use. `ray memory` lists "
            "them. Keep fewer references, or raise --object-store-memory along with the size of "
            "/dev/shm."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "ray.object_lost",
        ["objectlosterror:", "ownerdiederror:"],
        example="ray.exceptions.OwnerDiedError: Failed to retrieve object 00ff01.",
        near_miss="ray.exceptions.GetTimeoutError: Get timed out: some object(s) not ready.",
        advice=msg(
            "The worker or the node that had this object was lost. Run `ray list nodes`, and read "
            "raylet.out in /tmp/ray/session_latest/logs on that node."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "ray.version_mismatch",
        ["version mismatch: the cluster was started with"],
        example="RuntimeError: Version mismatch: The cluster was started with: Ray: 2.40.0 "
        "Python: 3.11.9",
        near_miss="RuntimeError: Version mismatch: the checkpoint has format 2",
        advice=msg(
            "This process and the cluster have different versions of Ray or Python. Use the same "
            "environment on every node, and start Ray again after an upgrade."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "ray.not_serializable",
        [
            "could not serialize the function",
            "could not serialize the argument",
            "could not serialize the actor",
            "could not serialize the put value",
        ],
        example="TypeError: Could not serialize the function train.step:",
        near_miss="TypeError: Object of type Tensor is not JSON serializable",
        advice=msg(
            "Ray must pickle what it sends to a worker. ray.util.inspect_serializability finds "
            "the part that fails, such as a lock or an open file: create that inside the task or "
            "the actor."
        ),
        retry=MISTAKE,
    ),
]
