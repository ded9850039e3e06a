"""`stacks PID` means the pid as its caller sees it."""

import json
import os
import subprocess

# Starts a rank with the given pid, then asks for the stacks of each pid that it is sent.
CONTAINER = r"""
echo $(($0 - 1)) > /proc/sys/kernel/ns_last_pid
RANK=0 WORLD_SIZE=1 MASTER_PORT=$1 sh -c 'echo $$; sleep 600; exit' &
while read pid; do
  echo 2 > /proc/sys/kernel/ns_last_pid
  rankwatch stacks $pid --json | tr -d '\n'; echo
done
"""


def test_pid_is_that_of_the_callers_own_namespace(host, ebpf):
    host.start_daemon()
    only_outside, pid = (rank.pid for rank in host.idle_ranks(2))
    (outside,) = host.client.stacks(pid)
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", CONTAINER]
    containers = [host.start(*unshare, pid, port, stdin=subprocess.PIPE) for port in (7, 8)]
    assert [int(container.read_line()) for container in containers] == [pid, pid]

    def jobs_seen_by(container, pid):
        os.write(container.process.stdin.fileno(), b"%d\n" % pid)
        return [stacks["job"] for stacks in json.loads(container.read_line().strip() or "[]")]

    first, second = (jobs_seen_by(container, pid) for container in containers)
    assert len(first) == len(second) == 1
    assert len({outside.job, *first, *second}) == 3
    assert [stacks.job for stacks in host.client.stacks(pid)] == [outside.job]
    assert jobs_seen_by(containers[0], only_outside) == []

    # `ps` shows the daemon's pids, which a container may use for its own ranks only.
    listed = {row.job: row.pid for row in host.client.ranks() if row.role == "rank"}
    assert jobs_seen_by(containers[0], listed[first[0]]) == first
    assert jobs_seen_by(containers[0], listed[second[0]]) == []
