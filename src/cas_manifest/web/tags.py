"""The first screen: the store's tags."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cas_manifest.queries.summaries import in_order, of_tags
from cas_manifest.store.tags.files import survey_files
from cas_manifest.web.pages import Pager, render, store_of


def tags(request: Request) -> Response:
    store = store_of(request)
    files, _ = survey_files(store, deleted=False, locks=False)
    rows = in_order(of_tags(store, files))
    page = Pager.of(request, len(rows))
    return render(request, "tags.html", rows=rows[page.rows], page=page)


ROUTES = [Route("/", tags)]
