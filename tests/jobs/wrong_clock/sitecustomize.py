"""Namespaces share one wall clock, so this stands in for that of another machine."""

import os
import time

_true_time = time.time_ns
time.time_ns = lambda: _true_time() + int(os.environ["CLOCK_AHEAD"]) * 1_000_000_000
