"""Writing a lineage to a file, in the format that its suffix names."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from cas_manifest.errors import InvalidInputError, RenderError
from cas_manifest.render.dot import to_dot
from cas_manifest.render.layout import DEFAULT_TIMEOUT, LayoutError, lay_out
from cas_manifest.render.mermaid import to_mermaid
from cas_manifest.render.node_link import to_node_link
from cas_manifest.render.page import to_page
from cas_manifest.render.prov_json import to_prov_json
from cas_manifest.render.view import Lineage

if TYPE_CHECKING:
    import networkx as nx

_WITHOUT_LAYOUT = {
    ".dot": to_dot,
    ".mmd": to_mermaid,
    ".prov.json": to_prov_json,  # before .json, which it ends with
    ".json": to_node_link,
}
SUFFIXES = (".svg", ".png", ".pdf", ".html", *_WITHOUT_LAYOUT)
_LONGEST_TIMEOUT = 1_000_000  # The system refuses to wait for much longer.


def draw(
    graph: Lineage | nx.DiGraph[str],
    path: str | os.PathLike[str],
    *,
    timeout: float = DEFAULT_TIMEOUT,
) -> Path:
    """Write what `lineage`, `walk` or `impact` gave, or a subgraph, and return the path.

    The suffix names the format: `.svg`, `.png`, `.pdf`, `.html`, `.dot`, `.mmd` (Mermaid), `.json`
    (node-link) or `.prov.json`. The file appears whole or not at all. If the layout fails or takes
    more than `timeout` seconds, the DOT source is left under the same name with `.dot` added.
    """
    path = Path(path)
    suffix = check_target(path)
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidInputError(f"The layout's time limit must be above 0 seconds, not {timeout}.")
    view = graph if isinstance(graph, Lineage) else Lineage.of_graph(graph)
    if suffix in _WITHOUT_LAYOUT:
        return _write(path, _WITHOUT_LAYOUT[suffix](view).encode())
    source = to_dot(view, for_pixels=suffix == ".png")
    try:
        image_format = "svg" if suffix == ".html" else suffix[1:]
        picture = lay_out(source, image_format, min(timeout, _LONGEST_TIMEOUT))
    except LayoutError as error:
        left = _write(path.with_name(f"{path.name}.dot"), source.encode())
        raise RenderError(f"Cannot draw {path}. {error} The DOT source is in {left}.") from None
    return _write(path, to_page(view, picture).encode() if suffix == ".html" else picture)


def check_target(path: Path) -> str:
    """The suffix that names the format. Raises if `path` is no place to draw to."""
    suffix = next((each for each in SUFFIXES if path.name.lower().endswith(each)), None)
    if suffix is None:
        raise InvalidInputError(f"Cannot draw {path}: end its name in {', '.join(SUFFIXES)}.")
    if not os.path.isdir(path.parent):
        raise InvalidInputError(f"Cannot draw {path}: there is no folder {path.parent}.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidInputError(f"Cannot draw {path}: it is there already, and is not a file.")
    return suffix


def _write(path: Path, data: bytes) -> Path:
    target = Path(os.path.realpath(path))  # A link stays a link.
    staged = target.with_name(f".casm-{uuid.uuid4().hex}.tmp")
    try:
        try:
            with staged.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, staged)
                file.write(data)
            staged.replace(target)
        finally:
            staged.unlink(missing_ok=True)
    except OSError as error:
        raise RenderError(f"Cannot write {path}: {error.strerror}.") from error
    return path
