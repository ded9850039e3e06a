"""`rankwatch doctor`."""

import sys
from argparse import Namespace

from rankwatch.cli.output import as_json, paint_for, show
from rankwatch.client import NoDaemon
from rankwatch.client.node import NodeClient
from rankwatch.model.checkup import Checkup, DaemonStatus, Piece
from rankwatch.model.errors import RankwatchError
from rankwatch.model.messages import msg
from rankwatch.model.tiers import TIERS
from rankwatch.render.doctor import render_checkup
from rankwatch.sources.doctor import call_probes_in, check_cluster_shell, check_evidence


def main(arguments: Namespace) -> None:
    doctor(arguments.json)


def doctor(json: bool) -> None:
    daemon, trouble = _ask_daemon()
    # What a daemon in a lower tier lacks, this user is likely to lack too.
    tier, pieces = ("", []) if daemon and daemon.tier == TIERS[0] else check_evidence()
    pieces.append(check_cluster_shell())
    checkup = Checkup(daemon.tier if daemon else tier, daemon, [*trouble, *pieces])
    checkup.call_probes = daemon.call_probes if daemon else call_probes_in(tier)
    show(as_json(checkup) if json else render_checkup(checkup, paint_for(sys.stdout)), sys.stdout)


def _ask_daemon() -> tuple[DaemonStatus | None, list[Piece]]:
    try:
        return NodeClient().status(), []
    except NoDaemon:
        return None, []
    except RankwatchError as error:
        adds = msg("every job on the node, with no wrapper")
        return None, [Piece("daemon", False, adds, str(error), "sudo systemctl restart rankwatch")]
