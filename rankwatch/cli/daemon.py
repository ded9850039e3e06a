"""`rankwatch daemon`."""

from argparse import Namespace

from rankwatch.daemon.runtime import run_and_exit
from rankwatch.daemon.service import serve


def main(arguments: Namespace) -> None:
    run_and_exit(lambda: serve(arguments.under, arguments.tier))
