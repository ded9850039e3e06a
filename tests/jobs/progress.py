"""How test jobs tell a test where they are, so that it never has to sleep."""

import json
import os


def report(event, **details):
    rank = int(os.environ.get("RANK", -1))
    namespace = os.stat("/proc/self/ns/pid").st_ino
    line = json.dumps(
        {"event": event, "rank": rank, "pid": os.getpid(), "namespace": namespace, **details}
    )
    os.write(1, f"{line}\n".encode())
