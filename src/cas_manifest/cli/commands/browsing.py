"""The command that shows a store in a browser."""

import sys
from importlib.util import find_spec

import typer

from cas_manifest.cli.options import option
from cas_manifest.cli.output import fail, warn
from cas_manifest.cli.session import Session

_LAST_PORT = 65535


def ui(
    session: Session,
    port: int | None = option(
        "--port", "N", "The port; 0 takes any.  [default: 8642, or the next free one]", minimum=0
    ),
) -> None:
    """Show the store in a browser, read-only.

    It listens on 127.0.0.1 until Ctrl-C, and admits only those who have the printed address.

    \b
    Example:
      casm ui
      casm ui --port 9000 --store s3://bucket/team
    """
    if port is not None and port > _LAST_PORT:
        raise typer.BadParameter(f"a port is at most {_LAST_PORT}.", param_hint="--port")
    for package in ("starlette", "uvicorn", "jinja2", "plotly"):
        if find_spec(package) is None:
            fail(f"casm ui needs {package}. Install cas-manifest with its extra: '.[ui]'.")
    from cas_manifest.web.server import serve

    location = session.store.location

    def announce(url: str, port: int) -> None:
        session.result({"url": url, "port": port, "store": location}, url)
        sys.stdout.flush()
        warn(f"Open that address to see {location}. Ctrl-C stops.")

    serve(session.store, port, announce)
