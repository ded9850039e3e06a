"""`rankwatch daemon`."""

from argparse import Namespace

from rankwatch.daemon.runtime import run_and_exit
from rankwatch.daemon.service import serve
from rankwatch.sources.pods import has_kubelet, see_cgroups_as_the_node_does


def main(arguments: Namespace) -> None:
    if not arguments.under and has_kubelet():
        see_cgroups_as_the_node_does()
    run_and_exit(lambda: serve(arguments.under, arguments.tier))
