"""A loopback proxy that makes an S3 or Azure server on loopback misbehave."""

import http.client
import random
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from xml.sax.saxutils import escape

_HOST = "127.0.0.1"
_OWN_HEADERS = {"connection", "content-length", "expect", "keep-alive", "transfer-encoding"}


class Request(NamedTuple):
    method: str
    target: str
    """The path and query, unquoted."""
    headers: Any
    """A rule may change these. The server notices if they were signed."""


@dataclass(frozen=True)
class Fault:
    """What becomes of one request. Unless it `arrives`, the server never sees it."""

    name: str
    arrives: bool = False
    status: int | None = None
    code: str = ""
    message: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    """These are added to the answer."""


CUT = Fault("cut before the request")
CUT_ANSWER = Fault("cut before the answer", arrives=True)
TRUNCATE = Fault("truncated body", arrives=True)
FLIP = Fault("flipped byte", arrives=True)
FLIP_UPLOAD = Fault("flipped byte on the way up", arrives=True)
HANG = Fault("no answer")
ERROR_500 = Fault("500", status=500, code="InternalError")
LATE_500 = Fault("500 after the request took effect", True, 500, "InternalError")
ERROR_503 = Fault("503", status=503, code="SlowDown")
DENIED = Fault("403", status=403, code="AccessDenied")
TRANSIENT = (ERROR_500, LATE_500, ERROR_503, CUT, CUT_ANSWER, TRUNCATE)

Rule = Callable[[Request], Fault | None]


def at_random(rate: float, seed: object) -> Rule:
    """A rule that gives this share of all requests one of the transient faults."""
    chance = random.Random(str(seed))
    return lambda request: chance.choice(TRANSIENT) if chance.random() < rate else None


class FaultProxy(ThreadingHTTPServer):
    """Serves at `endpoint` inside a `with` block. `rule` can be replaced at any time."""

    request_queue_size = 128

    def __init__(self, upstream: str, rule: Rule = lambda request: None, port: int = 0) -> None:
        address = urlsplit(upstream)
        if address.hostname != _HOST:
            raise ValueError(f"The proxy stands only before a server on {_HOST}.")
        super().__init__((_HOST, port), _Relay)
        self.upstream_port = address.port
        self.endpoint = f"http://{_HOST}:{self.server_port}"
        self.rule = rule
        self.faults: Counter[str] = Counter()
        self.closing = threading.Event()
        self._connections = 0
        self._changed = threading.Condition()

    def __enter__(self) -> "FaultProxy":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    def choose(self, request: Request) -> Fault | None:
        with self._changed:
            if fault := self.rule(request):
                self.faults[fault.name] += 1
        return fault

    def drain(self, timeout: float = 120) -> None:
        """Once all clients are dead: wait until what they had sent has reached the server."""
        # Connections are accepted in order, so when this one has been served, all are counted.
        with socket.create_connection((_HOST, self.server_port), timeout) as last:
            last.shutdown(socket.SHUT_WR)
            last.recv(1)
        with self._changed:
            if not self._changed.wait_for(lambda: not self._connections, timeout):
                raise TimeoutError("A request is still under way.")

    def process_request(self, request: Any, client_address: Any) -> None:
        self._count(1)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._count(-1)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # clients are killed, and hang up
            super().handle_error(request, client_address)

    def _count(self, change: int) -> None:
        with self._changed:
            self._connections += change
            self._changed.notify_all()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FaultProxy

    def handle(self) -> None:
        self._upstream = http.client.HTTPConnection(_HOST, self.server.upstream_port)
        try:
            super().handle()
        finally:
            self._upstream.close()

    def _relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length or "Host" not in self.headers:
            self.close_connection = True
            return
        fault = self.server.choose(Request(self.command, unquote(self.path), self.headers))
        if fault is FLIP_UPLOAD and body:
            body = body[:-1] + bytes([body[-1] ^ 1])
        if fault is None or fault.arrives:
            status, headers, body = self._forward(body)
        if fault is HANG:
            self.server.closing.wait()
        if fault in (CUT, CUT_ANSWER, HANG):
            self.close_connection = True
            return
        if fault and fault.status:
            error = f"<Code>{fault.code}</Code><Message>{escape(fault.message)}</Message>"
            status, headers, body = fault.status, {}, f"<Error>{error}</Error>".encode()
        headers.update(fault.headers if fault else ())
        if self.command == "HEAD":
            body = b""
        else:
            headers["content-length"] = str(len(body))
        if fault is TRUNCATE:
            body, self.close_connection = body[: len(body) // 2], True
        if fault is FLIP and body:
            body = body[:-1] + bytes([body[-1] ^ 1])
        lines = [f"HTTP/1.1 {status} Relayed", *map(": ".join, headers.items()), "", ""]
        self.wfile.write("\r\n".join(lines).encode("latin-1") + body)

    def _forward(self, body: bytes) -> tuple[int, dict[str, str], bytes]:
        # The Host header is passed on as it is, because it is signed.
        sent = {name: text for name, text in self.headers.items() if name.lower() != "expect"}
        self._upstream.request(self.command, self.path, body or None, sent)
        answer = self._upstream.getresponse()
        dropped = _OWN_HEADERS - ({"content-length"} if self.command == "HEAD" else set())
        headers = {name.lower(): text for name, text in answer.getheaders()}
        kept = {name: text for name, text in headers.items() if name not in dropped}
        data = answer.read()
        if answer.status >= 400:  # MinIO may hang up after a refusal without saying so
            self._upstream.close()
        return answer.status, kept, data

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def log_message(self, format: str, *arguments: Any) -> None:
        """Say nothing."""
