"""Records what a release stores, sends and offers, for the tests in this folder.

    git worktree add /tmp/release TAG && /tmp/release/scripts/setup.sh
    sudo /tmp/release/.venv/bin/python tests/compat/record.py /tmp/release

It takes about a minute and needs eBPF. It writes releases/COMMIT, which is never edited.

Real jobs run under the release's own code, in namespaces that hide this machine: the nodes have
made-up names, and every file is below /srv. Nothing is written if a trace of it shows all the same.
"""

import gzip
import importlib.util
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import zlib
from contextlib import closing
from pathlib import Path

import msgpack

HERE = Path(__file__).resolve().parent
# Run in the new namespaces, where the mounts end with it.
_ENTER = r"""
mount -t tmpfs none /srv
for name in python packages nccl release compat output; do
    mkdir /srv/$name; mount --rbind "$1" /srv/$name; shift
done
echo 00000000-0000-4000-8000-000000000001 > /srv/boot_id
mount --bind /srv/boot_id /proc/sys/kernel/random/boot_id
echo '127.0.0.2 gpu02' > /srv/hosts; mount --bind /srv/hosts /etc/hosts
cd /srv
# A report names a process's nearest ancestors, even beyond its namespace, so shells fill that list.
echo 'if [ $1 = 0 ]; then python/bin/python3 -m compat.recorder.main; else sh $0 $(($1 - 1)); fi' \
    > start
exec env -i PATH=/srv/bin:/usr/bin:/bin LD_LIBRARY_PATH=/srv/python/lib PYTHONDONTWRITEBYTECODE=1 \
    PYTHONPATH=/srv/release:/srv/packages:/srv sh start 16
"""
_NAMESPACES = ["--pid", "--fork", "--mount-proc", "--uts", "--net", "--cgroup", "--kill-child"]
# Names that the recorded jobs have too.
_ORDINARY = re.compile(r"python[\d.]*|(ba|da)?sh|sleep|env|timeout")


def main(checkout):
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "--short=7", "HEAD"])
    target = HERE / "releases" / commit.decode().strip()
    (nccl,) = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
    packages = next(path for path in sys.path if path.endswith("site-packages"))
    with tempfile.TemporaryDirectory() as output:
        folders = [sys.base_prefix, packages, f"{nccl}/lib", checkout, HERE, output]
        # Detached from the caller's processes, so only the pipe tells how it ended.
        detached = ["setsid", "--fork", "unshare", *_NAMESPACES, "sh", "-ec", _ENTER, "sh"]
        said = subprocess.check_output([*detached, *folders], stdin=subprocess.DEVNULL)
        if not said.endswith(b"recorded\n"):
            sys.exit("the recording failed")
        if traces := _traces_in(Path(output), _own_names([checkout, HERE, output])):
            sys.exit(f"the recording has traces of this machine: {traces}")
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(output, target)
        target.chmod(0o755)
    print(f"wrote {target}")


def _own_names(folders):
    """This machine's name, boot, folders and cgroups, and the processes above this one."""
    names = {os.uname().nodename, Path("/proc/sys/kernel/random/boot_id").read_text().strip()}
    names |= {sys.prefix, sys.base_prefix, str(Path.home()), *map(str, folders)} - {"/usr"}
    names |= set(re.findall(r":(/.+)", Path("/proc/self/cgroup").read_text()))
    pid = os.getppid()
    while pid:
        name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(")")
        names |= set() if _ORDINARY.fullmatch(name) else {name}
        pid = int(rest.split()[1])
    return names | {"unshare"}


def _traces_in(folder, names):
    pattern = re.compile("|".join(rf"(?<![\w/]){re.escape(name)}(?![\w-])" for name in names))
    files = (path for path in folder.rglob("*") if path.is_file())
    # What is the release's own text cannot be a trace.
    recorded = (path for path in files if not {"examples", "modules.json"} & set(path.parts))
    return {(path.name, found) for path in recorded for found in pattern.findall(_text_of(path))}


def _text_of(path):
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if ".db" not in path.name:
        return json.dumps(json.loads(content)) if ".json" in path.name else content.decode()
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        with closing(sqlite3.connect(file.name)) as store:
            rows = store.execute("SELECT report, evidence FROM jobs").fetchall()
            rows += store.execute("SELECT event FROM events").fetchall()
    return repr([msgpack.unpackb(zlib.decompress(blob)) for row in rows for blob in row])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(os.path.abspath(sys.argv[1]))
