"""What of the cgroup tree can be tried without changing a cgroup."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rankwatch.system import cgroup_tree


def test_pid_that_leads_no_process_counts_as_gone():
    with ThreadPoolExecutor(1) as threads, pytest.raises(ProcessLookupError):
        cgroup_tree._open_pidfd(threads.submit(threading.get_native_id).result())
