"""The checks of a request's headers, and the recording of its outcome."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from hmac import compare_digest
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cuvee.server.metrics import Metrics
from cuvee.server.settings import is_loopback
from cuvee.utils.progress import log_info

_PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")

type Location = Sequence[str | int]


def create_error_response(
    status: int, errors: Iterable[tuple[Location, str]], headers: Mapping[str, str] | None = None
) -> Response:
    """Return a JSON response with the location in the request and the message of each of `errors`."""
    detail = [{"loc": location, "msg": message, "type": "value_error"} for location, message in errors]
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


class AccessMiddleware:
    """Requires the bearer `token`, or without one a loopback Host header."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._check_headers(scope["path"], dict(scope["headers"])) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send)

    def _check_headers(self, path: str, headers: dict[bytes, bytes]) -> Response | None:
        if self._token is None:
            # With DNS rebinding, a web page could read responses through its visitor's browser.
            if not _is_loopback_header(headers.get(b"host", b"localhost")):
                message = "Without a token, the host must be localhost or a loopback address. Set CUVEE_TOKEN."
                return create_error_response(403, [(["header", "host"], message)])
        elif path not in _PUBLIC_PATHS:
            scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not compare_digest(credentials, self._token.encode()):
                message = "Send the server's token as 'Authorization: Bearer TOKEN'."
                errors = [(["header", "authorization"], message)]
                return create_error_response(401, errors, {"WWW-Authenticate": "Bearer"})
        return None


class MonitoringMiddleware:
    """Records each request in `metrics` and, optionally, in the access log."""

    def __init__(self, app: ASGIApp, metrics: Metrics, paths: Iterable[str], access_log: bool) -> None:
        self._app, self._metrics, self._paths, self._has_access_log = app, metrics, frozenset(paths), access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._record_request(scope, message["status"], time.perf_counter() - start_time)
            await send(message)

        await self._app(scope, receive, record_and_send)

    def _record_request(self, scope: Scope, status: int, seconds: float) -> None:
        path = scope["path"]
        # Arbitrary paths would create an unbounded number of time series.
        self._metrics.record_request(path if path in self._paths else "other", status, seconds)
        if self._has_access_log:
            timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
            client = quote(scope["client"][0], safe=":") if scope["client"] else "-"
            log_info(f"{timestamp} {client} {scope['method']} {quote(path[:200])} {status} {1000 * seconds:.1f}ms")


@lru_cache(maxsize=16)
def _is_loopback_header(header: bytes) -> bool:
    host = header.decode("latin-1")
    return is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0])
