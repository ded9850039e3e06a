"""How test jobs tell a test where they are, so that it never has to sleep."""

import json
import os

RANK_VARIABLES = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"]


def report(event, **details):
    rank = int(next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), -1))
    namespace = os.stat("/proc/self/ns/pid").st_ino
    line = json.dumps(
        {"event": event, "rank": rank, "pid": os.getpid(), "namespace": namespace, **details}
    )
    os.write(1, f"{line}\n".encode())
