#!/bin/sh
# Gives a failed job's verdict to its output and to sacct. In slurm.conf: Epilog=/PATH/epilog.sh
# Slurm drains a node whose epilog fails, and holds it until that ends. So this does neither.
PATH=/usr/local/bin:/usr/bin:/bin:$PATH timeout -s KILL 30 rankwatch slurm-epilog
exit 0
