"""An HTTP proxy in front of a local server. It records requests and injects faults."""

import contextlib
import http.client
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .http_thread import Handler, Server
from .servers import url

LOSE_REPLY = "lose the reply"
HANG_UP = "hang up"

Fault = str | int | tuple[int, bytes] | None
"""None to pass a request on, LOSE_REPLY, HANG_UP, a status, or a status and a body."""


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    written: int
    read: int = 0
    """The bytes of the reply's body, as `written` is of the request's."""
    arrived: float = field(default_factory=time.perf_counter)

    @property
    def kind(self) -> str:
        if target := self.headers.get("x-amz-target"):
            return target.split(".")[1]
        if self.method == "POST" and "?delete" in self.path:
            return "delete"
        return "list" if "list-type" in self.path else self.method.lower()

    @property
    def is_commit(self) -> bool:
        return self.method == "PUT" and self.path.endswith(".json") and "/_delta_log/" in self.path


class Proxy(Server):
    def __init__(self, upstream: int, keeps_bodies: bool = True) -> None:
        super().__init__(Relay)
        self.upstream, self.keeps_bodies = upstream, keeps_bodies
        self.url = url(self.server_port)
        self.requests: list[Request] = []
        self.fault: Callable[[Request], Fault] = lambda request: None

    def once(self, matches: Callable[[Request], bool], action: Callable[[], Fault]) -> None:
        """Calls `action` in place of `fault` for the first request that matches."""
        pending = [action]
        self.fault = lambda request: pending.pop()() if pending and matches(request) else None

    def take(self) -> list[Request]:
        """The requests since the last call, refused ones too."""
        requests, self.requests = self.requests, []
        return requests


class Relay(Handler):
    server: Proxy

    def relay(self) -> None:
        body, headers = self.read_body(), {name.lower(): value for name, value in self.headers.items()}
        self.close_connection = len(body) < int(headers.get("content-length", 0))
        if self.close_connection:
            return
        request = Request(self.command, self.path, headers, body if self.server.keeps_bodies else b"", len(body))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        self.close_connection = fault in (HANG_UP, LOSE_REPLY)
        if isinstance(fault, int | tuple):
            status, words = fault if isinstance(fault, tuple) else (fault, b"<Error><Code>Injected</Code></Error>")
            self.reply(status, [("etag", '"injected"')], words)
        elif fault != HANG_UP:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
                upstream.request(request.method, request.path, request.body or body or None, request.headers)
                reply = upstream.getresponse()
                content = reply.read()
            request.read = len(content)
            kept = [pair for pair in reply.getheaders() if pair[0].lower() not in ("transfer-encoding", "connection")]
            if fault != LOSE_REPLY:
                self.reply(reply.status, kept, content)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay
