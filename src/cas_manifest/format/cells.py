"""Which of a Frame's `details` repeat what is in its rows.

Manifests travel with a thin copy and blobs need not, so such details belong in the blob.
"""

from typing import Any

from cas_manifest.format.manifest import Manifest, as_dict
from cas_manifest.format.shapes import shape_of

_BLANKS = (None, 0, {"float": "nan"}, {"NA": None}, {"NaT": None})


def holds_cells(manifest: Manifest) -> bool:
    """Whether this is a Frame, as the first release wrote it, with values from its rows."""
    return shape_of(manifest).is_frame and has_cells(as_dict(manifest.value.get("details")))


def has_cells(details: dict[str, Any]) -> bool:
    """Whether `details` hold any value from the rows or their index."""
    specs = [details.get("index"), *as_dict(details.get("columns")).values()]
    return any(map(_column_has_cells, specs)) or _has_unused(as_dict(details.get("labels")))


def _column_has_cells(spec: Any) -> bool:
    if not isinstance(spec, dict):
        return False
    return (
        ("labels" in spec and as_dict(spec["labels"]).get("values") != [])
        or _items(spec.get("range"))[::2] not in ([], [0, 1])  # any but the rows' own numbers
        or len(str(spec.get("missing", ""))) > 1  # a letter for each missing cell
        or not _is_blank(as_dict(spec.get("dtype")).get("fill"))
        or any(map(_column_has_cells, [spec.get("dense"), spec.get("sorted")]))
        or any(map(_column_has_cells, _items(spec.get("levels"))))
    )


def _is_blank(fill: Any) -> bool:
    """Whether the value that a sparse column leaves out is zero or missing."""
    match fill:
        case {"numpy": [str(dtype), _, [item]]}:
            return item in _BLANKS or ("8[" in dtype and item == -(2**63))  # the last is NaT
    return fill in _BLANKS


def _has_unused(labels: dict[str, Any], codes: Any = None) -> bool:
    """Whether the column labels list more than the columns' names, as a part of a pivot does."""
    if "levels" in labels:
        levels = zip(_items(labels["levels"]), _items(labels.get("codes")), strict=False)
        return any(_has_unused(as_dict(level), used) for level, used in levels)
    categories = as_dict(as_dict(labels.get("dtype")).get("categories"))
    if categories and _has_unused(categories, labels.get("codes")):
        return True
    used = {code for code in _items(codes) if type(code) is int and code >= 0}
    return codes is not None and len(used) < len(_items(labels.get("codes", labels.get("values"))))


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
