"""Opaque ids that are unique across hosts and boots, and the same after a restart."""

from rankwatch.model.evidence import Node
from rankwatch.model.process import ProcessKey

try:
    # hashlib would map OpenSSL, 5 MB of the daemon's memory.
    from _blake2 import blake2b
except ImportError:
    from hashlib import blake2b


def job_id(node: Node, launcher: str | None, founder: ProcessKey, uid: int) -> str:
    return digest(node.boot_id, node.pid_namespace, launcher, *founder, uid)


def finding_id(job: str, key: ProcessKey) -> str:
    return digest(job, *key)


def digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=8).hexdigest()
