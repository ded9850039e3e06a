"""Serves the daemon's file of metrics, so that root itself listens on no network."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from rankwatch.model.errors import BadRequest
from rankwatch.model.messages import msg

_DEADLINE = 5


def serve_metrics(path: str, port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = _DEADLINE

        def do_GET(self) -> None:
            try:
                text = Path(path).read_bytes()
            except OSError:
                self.send_error(503, "the daemon has written no metrics")
                return
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(text)

        def log_message(self, *_: object) -> None:
            """A line for each scrape would bury the agent's own."""

    try:
        server = HTTPServer(("", port), Handler)
    except (OSError, OverflowError) as error:
        raise BadRequest(
            msg("cannot serve the metrics on port {port}: {reason}", port=port, reason=error)
        ) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
