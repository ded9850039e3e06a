"""rankwatch, as on a kernel like Linux 5.4: with loops, but none of what came after them."""

import sys

from rankwatch.cli import main
from rankwatch.sources.bpf.bcc import programs

programs.find_features = lambda: programs.Features(
    bounded_loops=True, separate_reads=False, global_subprograms=False, ring_buffer=False
)
sys.exit(main(sys.argv[1:]))
