import compileall
import os
import platform
import sys

import rankwatch
from benchmarks import (
    beside,
    calls,
    compositions,
    cost,
    fleet,
    heartbeats,
    hook,
    jobs,
    large_mapping,
    latency,
    logs,
    many_jobs,
    masking,
    merge,
    scale,
    second_kills,
    sick_store,
    slow_ranks,
)

BENCHMARKS = {
    "beside": beside.side_by_side,
    "exec": beside.fork_and_exec,
    "probes": latency.probe_start_up,
    "finding": latency.death_to_answer,
    "why": latency.command_start_up,
    "cost": cost.daemon_cost,
    "ranks": scale.many_ranks,
    "findings": scale.many_findings,
    "endurance": scale.many_jobs,
    "restarts": many_jobs.restarts,
    "idle-jobs": many_jobs.idle_jobs,
    "large-mapping": large_mapping.longest_wait,
    "sick-store": sick_store.delay_of_a_job,
    "logs": logs.long_logs,
    "masking": masking.masking,
    "merge": merge.many_nodes,
    "fleet": fleet.at_scale,
    "hook": hook.hook_start_up,
    "slowdown": calls.on_the_host,
    "heartbeats": heartbeats.probe_cost,
    "stall": heartbeats.time_to_flag,
    "slow-ranks": slow_ranks.accuracy,
    "slow-cost": slow_ranks.cost,
    "catalogue": jobs.catalogue,
    "compositions": compositions.accuracy,
    "guest-slowdown": calls.in_the_guest,
    "guest-cpus": calls.many_cpus,
    "guest-second-kills": second_kills.in_the_guest,
    "guest-tools": jobs.guest_tools,
    "guest-catalogue": jobs.guest_catalogue,
}


def main() -> int:
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"no benchmark {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
    if os.geteuid() != 0:
        sys.exit("the benchmarks load eBPF probes, which needs root")
    print(f"Linux {platform.release()}, Python {platform.python_version()}, {os.cpu_count()} cores")
    compileall.compile_dir(os.path.dirname(rankwatch.__file__), quiet=1)  # as pip does
    all_met = True
    for name in names:
        for result in BENCHMARKS[name]():
            print(result, flush=True)
            all_met &= result.met
    return 0 if all_met else 1


sys.exit(main())
