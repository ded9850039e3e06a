"""The few calls to the API server that the agent makes, with its pod's service account."""

import http.client
import json
import os
import ssl
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlencode

from rankwatch.model.errors import BadRequest, Unreachable
from rankwatch.model.messages import msg

Object = dict[str, Any]

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_DEADLINE = 30.0
_WATCH_SECONDS = 300


class Refused(Unreachable):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes answered {status}: {message[:300]}")
        self.status = status


class Api:
    def __init__(self) -> None:
        self._host = os.environ.get("KUBERNETES_SERVICE_HOST", "")
        self._port = int(os.environ.get("KUBERNETES_SERVICE_PORT") or 443)
        if not self._host or not os.path.exists(f"{_ACCOUNT}/ca.crt"):
            raise BadRequest(
                msg("kubernetes-agent must run in a pod that has a service account's token")
            )
        self._tls = ssl.create_default_context(cafile=f"{_ACCOUNT}/ca.crt")

    def call(self, method: str, *path: str, body: Object | None = None, **query: str) -> Object:
        return dict(json.loads(b"".join(self._lines(method, path, query, body, _DEADLINE))))

    def watch(self, *path: str, **query: str) -> Iterator[tuple[str, Object]]:
        """Yield the kind of each change and its object, for some minutes."""
        query |= {"watch": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        for line in self._lines("GET", path, query, None, _WATCH_SECONDS + _DEADLINE):
            change = json.loads(line)
            yield change["type"], change["object"]

    def _lines(
        self,
        method: str,
        path: tuple[str, ...],
        query: dict[str, str],
        body: Object | None,
        deadline: float,
    ) -> Iterator[bytes]:
        connection = http.client.HTTPSConnection(
            self._host, self._port, timeout=deadline, context=self._tls
        )
        target = "/".join(["/api/v1", *(quote(each, safe="") for each in path)])
        try:
            with open(f"{_ACCOUNT}/token") as token:  # each time, since the kubelet renews it
                headers = {"Authorization": f"Bearer {token.read().strip()}"}
            headers["Content-Type"] = "application/json"
            connection.request(
                method, f"{target}?{urlencode(query)}", json.dumps(body) if body else None, headers
            )
            response = connection.getresponse()
            if response.status >= 300:
                raise Refused(response.status, response.read(4096).decode(errors="replace"))
            yield from response
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(f"cannot reach Kubernetes at {self._host}: {error}") from None
        finally:
            connection.close()
