"""Serving the application on loopback."""

import errno
import os
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

import uvicorn

from cas_manifest.errors import CasError, InvalidInputError
from cas_manifest.queries.runs import StoredRuns, list_runs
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
        runs = StoredRuns()
        server = server_of(store, token, runs)
        port = listener.getsockname()[1]
        announce(f"http://{HOST}:{port}/?token={token}", port)
        threading.Thread(target=_prepare, args=(store, runs), daemon=True).start()
        server.run([listener])


def _prepare(store: Store, runs: StoredRuns) -> None:
    """Do the slow part of the first pages while the user turns to the browser."""
    import_module("numpy")
    if not store.objects.remote:  # Listing a bucket costs money, so that waits until it is asked.
        with suppress(CasError, OSError):  # The page that needs the runs will say what is wrong.
            list_runs(store, None, (), stored=runs)


def server_of(store: Store, token: str, runs: StoredRuns | None = None) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(store, token, runs or StoredRuns()),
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
