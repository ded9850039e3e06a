"""Keeps the servers of jobs on loopback. PyTorch's TCPStore has no setting for its address."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile

SOURCE = b"""
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int listen(int socket, int backlog)
{
    struct stat network;

    // The networks that tests make for themselves lead nowhere.
    if (stat("/proc/self/ns/net", &network) || network.st_ino == OURS)
        setsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, "lo", sizeof "lo");
    return syscall(SYS_listen, socket, backlog);
}
"""


def on_loopback(environment):
    if not shutil.which("cc"):  # as on many GPU nodes
        return environment
    libraries = filter(None, [environment.get("LD_PRELOAD"), _library()])
    return environment | {"LD_PRELOAD": ":".join(libraries)}


@functools.cache
def _library():
    """It is outside the cache, which other users cannot read."""
    descriptor, path = tempfile.mkstemp(".so", "loopback-")
    os.close(descriptor)
    atexit.register(os.unlink, path)
    options = ["-shared", "-fPIC", f"-DOURS={os.stat('/proc/self/ns/net').st_ino}"]
    subprocess.run(["cc", *options, "-xc", "-", "-o", path], input=SOURCE, check=True)
    os.chmod(path, 0o755)
    return path
