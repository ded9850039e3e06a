#!/opt/rankwatch/bin/python
"""A Slurm epilog: logs why the job failed on this node, and drains the node if it is at fault.

Name a Python that has rankwatch in the first line, since an epilog has no PATH. In slurm.conf:

    Epilog=/etc/slurm/slurm_epilog.py

`journalctl -t rankwatch-epilog` shows what it wrote.
"""

import os
import sys
import syslog
import traceback

import rankwatch

DRAIN = 1  # Slurm drains a node whose epilog fails


def failures(slurm_job: str, user: str) -> list[rankwatch.Report]:
    """One Slurm job can run several. Any process can claim its number, hence the user."""
    client = rankwatch.Client()
    rows = [row for row in client.jobs(limit=200) if (row.slurm_job, row.user) == (slurm_job, user)]
    reports = [client.why(job=row.id, wait=0 if row.final else 5) for row in reversed(rows)]
    return [report for report in reports if report.root_cause]


def node_is_proven_faulty(report: rankwatch.Report) -> bool:
    """By the kernel or the driver. A job that merely prints an ECC error must not drain a node."""
    gpus = [gpu for finding in report.findings for gpu in finding.gpus]
    bad_gpu = any(
        gpu.lost
        or gpu.remapping_failed
        or any(error.action and error.blame in ("hardware", "driver") for error in gpu.errors)
        for gpu in gpus
    )
    bad_ram = any(finding.cause == "hardware_memory" for finding in report.findings)
    return bool(report.avoid_node) and (bad_gpu or bad_ram)


def main() -> int:
    slurm_job, status = os.environ["SLURM_JOB_ID"], 0
    for report in failures(slurm_job, os.environ["SLURM_JOB_USER"]):
        assert report.root_cause
        root = report.root_cause
        syslog.syslog(f"job {slurm_job}: {root.summary} See: rankwatch why --job {report.job.id}")
        if node_is_proven_faulty(report):
            syslog.syslog(f"job {slurm_job}: draining this node. {report.avoid_node_reason}")
            status = DRAIN
    return status


if __name__ == "__main__":
    syslog.openlog("rankwatch-epilog")
    try:
        sys.exit(main())
    except rankwatch.RankwatchError as error:
        syslog.syslog(f"no verdict: {error}")
    except Exception:  # a fault of this script is no reason to drain the node
        syslog.syslog(traceback.format_exc())
