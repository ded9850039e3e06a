"""`run --on-event`: passes the events of the command's jobs to a hook that runs as the user."""

import contextlib
import threading

from rankwatch.cli.output import complain
from rankwatch.client import Client
from rankwatch.model.errors import RankwatchError
from rankwatch.model.listings import EventRow
from rankwatch.model.messages import msg
from rankwatch.system.hook import Hook


class EventForwarder:
    """Follows the job's events. To be made once signals are blocked, or its threads take them."""

    def __init__(self, command: str, client: Client, pid: int) -> None:
        self._client, self._pid = client, pid
        self._stream = client.events(pid=pid)
        self._cursor = self._stream.cursor
        self._hook = Hook(command, complain)
        self._lock = threading.Lock()
        self._finished = False
        threading.Thread(target=self._follow, name="events", daemon=True).start()

    def finish(self) -> None:
        """The job's last event may still be on its way, so that is asked for."""
        with self._lock, contextlib.suppress(RankwatchError):
            self._finished = True
            for event in self._client.events(self._cursor, pid=self._pid, timeout=0):
                self._forward(event)
        self._hook.finish()

    def give_up(self) -> None:
        self._finished = True
        self._hook.give_up()

    def _follow(self) -> None:
        try:
            for event in self._stream:
                with self._lock:
                    if self._finished:
                        return
                    self._forward(event)
        except RankwatchError as error:
            if not self._finished:
                complain(msg("no further events for --on-event: {reason}", reason=error))

    def _forward(self, event: EventRow) -> None:
        self._cursor = event.cursor
        if event.kind != "gap":
            self._hook.submit(event)
