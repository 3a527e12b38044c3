"""The only two ways in which stored bytes reach a browser: as an attachment, or a raster image."""

from collections.abc import Iterator
from itertools import chain
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from cas_manifest.errors import InvalidInputError
from cas_manifest.files.downloads import file_download, folder_download
from cas_manifest.queries.previews import LARGEST_IMAGE, image_type
from cas_manifest.web.artifact import visit_of
from cas_manifest.web.pages import query_of, store_of

_SANDBOX = {"Content-Security-Policy": "sandbox; default-src 'none'"}


def download(request: Request) -> Response:
    """Send a file, or a folder as a tar archive, or else the manifest itself."""
    visit = visit_of(request)
    entry, name = visit.entry, visit.file_name
    if entry and entry.kind == "folder":
        size, chunks = folder_download(visit.store, entry.target, name)
        name += ".tar"
    else:
        size, chunks = file_download(visit.store, entry.target if entry else visit.value_id)
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    # The first chunk is read here, so that most failures still get an error page. A later one
    # closes the connection short of its Content-Length, which every client takes for a failure.
    chunks = chain([next(chunks)], chunks)
    return _stream(request, size, chunks, "application/octet-stream", disposition)


def image(request: Request) -> Response:
    store = store_of(request)
    size, chunks = file_download(store, query_of(request).get("id", ""))
    head = next(chunks)
    if size > LARGEST_IMAGE or not (media_type := image_type(head)):
        raise InvalidInputError("That is no image that can be shown.")
    return _stream(request, size, chain([head], chunks), media_type, "inline")


def _stream(
    request: Request, size: int, chunks: Iterator[bytes], media_type: str, disposition: str
) -> Response:
    headers = _SANDBOX | {"Content-Length": str(size), "Content-Disposition": disposition}
    return StreamingResponse(() if request.method == "HEAD" else chunks, 200, headers, media_type)


ROUTES = [Route("/artifact/download", download), Route("/artifact/image", image)]
