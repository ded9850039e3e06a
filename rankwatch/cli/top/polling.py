"""Asks for the ranks from a thread, so that a daemon that hangs delays no key."""

import threading
import time
from collections.abc import Callable

from rankwatch.cli.lookup import own_store
from rankwatch.client import NoDaemon
from rankwatch.client.node import NodeClient
from rankwatch.model.errors import RankwatchError
from rankwatch.model.text import timestamp
from rankwatch.render.top import Reading


def read_ranks() -> Reading:
    try:
        rows, from_store = NodeClient().ranks(), False
    except NoDaemon as absent:
        rows, from_store = own_store(absent).ranks(), True
    return Reading(rows, timestamp(time.time_ns()), from_store)


class Poller:
    def __init__(self, first: Reading, interval: float, notify: Callable[[], None]) -> None:
        self.latest = first
        threading.Thread(target=self._poll, args=(interval, notify), daemon=True).start()

    def _poll(self, interval: float, notify: Callable[[], None]) -> None:
        while True:
            time.sleep(interval)
            try:
                self.latest = read_ranks()
            except Exception as error:  # if the thread ended, old figures would pass for new
                problem = str(error) if isinstance(error, RankwatchError) else repr(error)
                self.latest = self.latest.replace(problem=problem)
            notify()
