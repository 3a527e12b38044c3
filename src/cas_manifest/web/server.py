"""Serving the application on loopback."""

import errno
import os
import secrets
import socket
from collections.abc import Callable

import uvicorn

from cas_manifest.errors import InvalidInputError
from cas_manifest.store.store import Store
from cas_manifest.web.app import create_app

HOST = "127.0.0.1"
# Bookmarks need the same port each time. A second store gets the next one.
_USUAL_PORTS = range(8642, 8662)
_BY_SIGNAL = 128


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: object) -> None:
        # A clean exit would wait for every query under way. They only read, so nothing is lost.
        os._exit(_BY_SIGNAL + sig)


def serve(store: Store, port: int | None, announce: Callable[[str, int], None]) -> None:
    """Serve `store` until a signal. `announce` gets the full address and the port."""
    token = secrets.token_urlsafe(24)
    with listen(port) as listener:
        server = server_of(store, token)
        port = listener.getsockname()[1]
        announce(f"http://{HOST}:{port}/?token={token}", port)
        server.run([listener])


def server_of(store: Store, token: str) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(store, token),
        access_log=False,  # It would hold the token.
        log_config=None,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=1,
    )
    return _Server(config)


def listen(port: int | None) -> socket.socket:
    """Listen on `port`, where 0 means any; or with None, on the first usual port that is free."""
    for candidate in [*_USUAL_PORTS, 0] if port is None else [port]:
        try:
            return socket.create_server((HOST, candidate))
        except OSError as error:
            reason = (
                "is in use"
                if error.errno == errno.EADDRINUSE
                else f"was refused ({error.strerror})"
            )
    raise InvalidInputError(f"Port {candidate} {reason}. Give another --port, or leave it out.")
