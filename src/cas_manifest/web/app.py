"""The web application: its screens, its static files and its error pages."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from cas_manifest.errors import CasError
from cas_manifest.queries.browsing import LargeFolders
from cas_manifest.queries.runs import StoredRuns
from cas_manifest.store.store import Store
from cas_manifest.web import artifact, charts, compare, pages, runs, space, stored_bytes, tags
from cas_manifest.web.guard import Guard

# A screen's endpoints are plain functions, which Starlette calls on worker threads.
_SCREENS = (tags, artifact, stored_bytes, space, runs, compare)


def create_app(store: Store, token: str, stored_runs: StoredRuns) -> ASGIApp:
    app = Starlette(
        routes=[
            *(route for screen in _SCREENS for route in screen.ROUTES),
            Route("/static/plotly.min.js", _plotly),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ],
        exception_handlers=dict.fromkeys(
            (CasError, OSError, HTTPException, Exception), pages.error_page
        ),
    )
    store.use_local_clock()
    app.state.store = store
    app.state.large_folders = LargeFolders()
    app.state.known_tags = {}
    app.state.runs = stored_runs
    app.state.measured = {}
    return Guard(app, token)  # Outermost, so that the page for a crash has its headers too.


def _plotly(request: Request) -> FileResponse:
    return FileResponse(str(charts.plotly_script()), media_type="text/javascript")
