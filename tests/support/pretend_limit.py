"""A memory limit made of ordinary files, under which the guard finds every process."""

from rankwatch.sources.memory.hierarchy import MemoryHierarchy

MIB = 1 << 20
LIMIT = 400 * MIB


class PretendLimit(MemoryHierarchy):
    def __init__(self, folder, unified=True):
        super().__init__(str(folder), "/", unified)
        self.folder = folder

    def path_in(self, membership):
        return "/" if membership else None

    def set(self, free, cache=0, dirty=0, pids=()):
        """`free` is unused. `cache` is page cache, of which `dirty` is not yet written."""
        if self.unified:
            names, counts = ("max", "current"), f"inactive_file {cache}\nfile_dirty {dirty}\n"
            counts += "active_file 0\n"
        else:
            names = ("limit_in_bytes", "usage_in_bytes")
            counts = f"total_inactive_file {cache}\ntotal_dirty {dirty}\ntotal_active_file 0\n"
        self.folder.mkdir(exist_ok=True)
        for name, content in {
            "cgroup.procs": "".join(f"{pid}\n" for pid in pids),
            "memory.stat": counts,
            f"memory.{names[1]}": LIMIT - free,
            f"memory.{names[0]}": LIMIT,
        }.items():
            (self.folder / "new").write_text(str(content))
            (self.folder / "new").replace(self.folder / name)

    def in_a_daemon(self):
        """Returns Python that puts a daemon's guard under it, and lists the files that it opens."""
        return (
            "import os, sys\n"
            "from rankwatch.sources.memory import guard, hierarchy\n"
            f"limit = hierarchy.MemoryHierarchy({str(self.folder)!r}, '/', True)\n"
            "limit.path_in = lambda membership: '/' if membership else None\n"
            "guard.GUARD.cgroups = limit\n"
            f"log = os.open('{self.folder}/opened', os.O_WRONLY | os.O_CREAT | os.O_APPEND)\n"
            "note = lambda path: os.write(log, f'{path}\\n'.encode(errors='replace'))\n"
            "sys.addaudithook(lambda event, what: event == 'open' and note(what[0]))"
        )

    def opened(self):
        """Returns the files that the daemon has opened so far."""
        return (self.folder / "opened").read_text().splitlines()
