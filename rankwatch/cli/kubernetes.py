"""`rankwatch kubernetes-agent`."""

import signal
import sys
from argparse import Namespace

from rankwatch.cli.output import complain
from rankwatch.kubernetes.agent import Agent
from rankwatch.kubernetes.api import Api
from rankwatch.kubernetes.metrics import serve_metrics
from rankwatch.sources.config import read_settings
from rankwatch.sources.node import host_name


def main(arguments: Namespace) -> None:
    api = Api()
    if arguments.metrics_port:
        serve_metrics(read_settings().metrics_file, arguments.metrics_port)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # as pid 1 it would be ignored
    Agent(api, host_name(), complain).run()
