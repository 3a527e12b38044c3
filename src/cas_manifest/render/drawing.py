"""Writing a lineage to a file, in the format that its suffix names."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from cas_manifest.errors import InvalidInputError, RenderError
from cas_manifest.files.destination import inherit_permissions
from cas_manifest.files.scratch import staging_file_name
from cas_manifest.render.diagrams import DEFAULT_TIMEOUT, LayoutError, lay_out, to_dot, to_mermaid
from cas_manifest.render.exports import to_node_link, to_prov_json
from cas_manifest.render.lineage import Lineage
from cas_manifest.render.page import to_page
from cas_manifest.support.local_paths import local_path
from cas_manifest.support.pickles import public

if TYPE_CHECKING:
    import networkx as nx

_WITHOUT_LAYOUT: dict[str, Callable[[Lineage], str]] = {
    ".dot": lambda view: to_dot(view.picture),
    ".mmd": lambda view: to_mermaid(view.picture, fold=view.folds),
    ".cdx.json": Lineage.bill_of_materials,
    ".prov.json": to_prov_json,  # These two must be tried before .json, which would match too.
    ".json": to_node_link,
}
SUFFIXES = (".svg", ".png", ".pdf", ".html", *_WITHOUT_LAYOUT)
_LONGEST_TIMEOUT = 1_000_000  # The system refuses to wait for much longer.


@public
def draw(
    graph: Lineage | nx.DiGraph[str],
    path: str | os.PathLike[str],
    *,
    timeout: float = DEFAULT_TIMEOUT,
) -> Path:
    """Draw a graph from `lineage`, `walk` or `impact`, or a subgraph, to `path`. Return the path.

    The suffix names the format: `.svg`, `.png`, `.pdf`, `.html`, `.dot`, `.mmd` (Mermaid), `.json`
    (node-link), `.prov.json` or `.cdx.json` (CycloneDX). The file appears whole or not at all. If
    the layout fails or takes more than `timeout` seconds, the DOT source is left under the same
    name with `.dot` added.
    """
    path, suffix = check_target(path)
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidInputError(f"The layout's time limit must be above 0 seconds, not {timeout}.")
    view = graph if isinstance(graph, Lineage) else Lineage.of_graph(graph)
    if suffix in _WITHOUT_LAYOUT:
        return _write(path, _WITHOUT_LAYOUT[suffix](view).encode())
    view = view.with_status() if suffix == ".html" else view
    source = to_dot(view.picture, for_pixels=suffix == ".png")
    try:
        image_format = "svg" if suffix == ".html" else suffix[1:]
        picture = lay_out(source, image_format, min(timeout, _LONGEST_TIMEOUT))
    except LayoutError as error:
        left = _write(path.with_name(f"{path.name}.dot"), source.encode())
        raise RenderError(f"Cannot draw {path}. {error} The DOT source is in {left}.") from None
    return _write(path, to_page(view, picture).encode() if suffix == ".html" else picture)


def check_target(target: str | os.PathLike[str]) -> tuple[Path, str]:
    """Check that a drawing can be written to `target`. Return its path and its suffix."""
    path = Path(local_path(target, file=True))
    suffix = next(filter(path.name.lower().endswith, SUFFIXES), None)
    if suffix is None:
        raise InvalidInputError(f"Cannot draw {path}: end its name in {', '.join(SUFFIXES)}.")
    if not os.path.isdir(path.parent):
        raise InvalidInputError(f"Cannot draw {path}: there is no folder {path.parent}.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidInputError(f"Cannot draw {path}: it is there already, and is not a file.")
    return path, suffix


def _write(path: Path, data: bytes) -> Path:
    target = Path(os.path.realpath(path))  # Replace what a symlink points at, not the symlink.
    staged = target.with_name(staging_file_name())
    mode = 0o600 if os.path.exists(target) else 0o666
    try:
        try:
            with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(data)
            inherit_permissions(str(target), str(staged))
            staged.replace(target)
        finally:
            staged.unlink(missing_ok=True)
    except OSError as error:
        raise RenderError(f"Cannot write {path}: {error.strerror}.") from error
    return path
