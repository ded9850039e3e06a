"""Tells which kind of library an address in a process belongs to."""

import os
import re
from bisect import bisect_right
from itertools import islice

from rankwatch.sources import proc

_CODE = re.compile(rb"^(\w+)-(\w+) ..x. \S+ \S+ \d+ +(.+)$", re.M)
_KINDS = re.compile(
    rb"(?P<program>(lib)?python)|(?P<driver>libcuda(rt)?[.-]|libnvidia)"
    rb"|(?P<system>lib(c|pthread|rt|stdc\+\+)[.-]|ld-|\[vdso)"
    rb"|(?P<torch>lib(torch_\w+|c10|gloo|nccl)[.-])"
)
_MAX_MAPS = 4 << 20
_NO_CALLER = (None, "system")


class CodeMap:
    """The kinds: "program", the CUDA "driver", "torch" or NCCL, "system", "other". Can block."""

    def __init__(self, pid: int) -> None:
        try:
            program = os.readlink(b"/proc/%d/exe" % pid)
            regions = _CODE.findall(proc.read_whole(f"/proc/{pid}/maps", _MAX_MAPS))
        except OSError:
            program, regions = b"", []
        self._starts = [int(start, 16) for start, _, _ in regions]
        self._ends = [int(end, 16) for _, end, _ in regions]
        names = (b"python" if path == program else os.path.basename(path) for *_, path in regions)
        self.kinds = [(named and named.lastgroup) or "other" for named in map(_KINDS.match, names)]

    def kind_at(self, address: int) -> str | None:
        index = bisect_right(self._starts, address) - 1
        return self.kinds[index] if index >= 0 and address < self._ends[index] else None

    def caller_in(self, stack: bytes) -> str | None:
        """Returns the kind of the code that has called the C library, given the top of a stack.

        Some words on a stack are left over from earlier calls. So the first does not count if the
        next two are the interpreter's, as when Python itself sleeps just after a call of PyTorch.
        """
        kinds = map(self.kind_at, memoryview(stack)[: len(stack) & ~7].cast("Q"))
        callers = list(islice((each for each in kinds if each not in _NO_CALLER), 3))
        return "program" if callers[1:] == ["program"] * 2 else next(iter(callers), None)
