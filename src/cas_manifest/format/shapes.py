"""The one place that knows the built-in classes' stored names (titles) and fields.

A manifest with a built-in title may have unexpected fields, so nothing here raises on them.
"""

import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from cas_manifest.format.layout import digest_of
from cas_manifest.format.manifest import Link, Manifest, as_dict, as_list, ref_target
from cas_manifest.format.runs import StoredRun

_PREFIX = "cas."
FILE = "cas.File"
DIRECTORY = "cas.Directory"
FRAME = "cas.Frame"
ARRAY = "cas.Array"
JSON = "cas.Json"
PICKLED = "cas.Pickled"
TABLE = "cas.Table"
TENSORS = "cas.Tensors"
STATE = "cas.State"
RUN = "cas.Run"
FAILED_RUN = "cas.FailedRun"
OUTPUT = "cas.Output"
REFERENCE = "cas.Reference"
SHARDS = "cas.Shards"
LOCK = "cas.Lock"
IMPORT = "cas.Import"
OUTPUT_VALUE, OUTPUT_RUN = "value", "run"
"""The fields that hold an Output's two Refs."""
CELLS, OUTSIDE = "notebook_cells.py", ".outside"
"""Names in a Run's saved code: the file of notebook cells, and the folder of non-project code."""
HIDDEN = "<hidden>"
"""The text that replaces a secret in a Run."""

EXTENSIONS = {FILE: "", DIRECTORY: "", FRAME: ".parquet", ARRAY: ".npy", JSON: ".json"}
EXTENSIONS |= {PICKLED: ".pkl", TABLE: ".parquet", TENSORS: ".safetensors", STATE: ""}
"""The classes that hold data, with the extension of their blobs."""
BUILT_IN = frozenset({*EXTENSIONS, RUN, FAILED_RUN, OUTPUT, REFERENCE, SHARDS, LOCK})

_GIVEN_TO_A_RUN = re.compile(r"(inputs|params)\b").match
_INPUT = re.compile(r'inputs(?:\.(\w+)|\[("(?:[^"\\]|\\.)*")\])').fullmatch
_ENTRY = re.compile(r"entries\[(\d+)\]\.ref").fullmatch
_BLANKS = (None, 0, {"float": "nan"}, {"NA": None}, {"NaT": None})


class Entry(NamedTuple):
    """One entry of a stored folder. `target` is an id, or the path that a symlink points to."""

    name: Any
    kind: Any
    target: Any = None
    size: int | None = None
    executable: bool = False

    def as_a_file(self) -> dict[str, Any]:
        """Return the fields of a `File` manifest with this entry's name and content."""
        return {"name": self.name, "data": self.encoded()["ref"]}

    def encoded(self) -> dict[str, Any]:
        name, kind, target, size, executable = self
        if kind == "file":
            ref = {"hash_str": target, "blob_size": size}
            return {"name": name, "kind": kind, "ref": ref, "executable": executable}
        rest = {"ref": {"hash_str": target}} if kind == "folder" else {"target": target}
        return {"name": name, "kind": kind, **rest}


class Shaped:
    """A mixin that tells which built-in class a manifest is (`is_run`), and reads its fields.

    Subclasses supply `type`, the stored class name, and `value`, the fields as JSON.
    """

    __slots__ = ()
    if TYPE_CHECKING:
        type: Any
        value: Any

    is_run = property(lambda self: self.type in (RUN, FAILED_RUN))
    is_failed_run = property(lambda self: self.type == FAILED_RUN)
    is_output = property(lambda self: self.type == OUTPUT)
    is_reference = property(lambda self: self.type == REFERENCE)
    is_folder = property(lambda self: self.type == DIRECTORY)
    is_file = property(lambda self: self.type == FILE)
    is_executable = property(lambda self: self.is_file and bool(self.field("executable", bool)))
    is_frame = property(lambda self: self.type in (FRAME, TABLE))
    is_data = property(lambda self: self.type in EXTENSIONS)
    is_array = property(lambda self: self.type == ARRAY)
    is_tensors = property(lambda self: self.type == TENSORS)
    is_state = property(lambda self: self.type == STATE)
    is_pickled = property(lambda self: self.type == PICKLED)
    is_built_in = property(lambda self: self.type.startswith(_PREFIX))
    short_type = property(lambda self: self.type.removeprefix(_PREFIX))
    content_field = property(lambda self: OUTPUT_VALUE if self.is_output else "data")

    def field(self, name: str, expected: object) -> Any:
        """A top-level field, or None if it is not of the `expected` type."""
        found = self.value.get(name) if self.value else None
        return found if type(found) is expected else None

    @property
    def name(self) -> str:
        """The name to show: a Run's step, a Reference's location, or else its `name` field."""
        field = "step" if self.is_run else "location" if self.is_reference else "name"
        return self.field(field, str) or ""

    @property
    def stated_size(self) -> Any:
        """The size of the data in bytes, according to the manifest's own fields."""
        if self.is_folder or self.is_reference or self.is_state:
            return self.field("size", int)
        return as_dict(self.field("data", dict)).get("blob_size") if self.is_data else None

    def run(self, digest_length: int) -> str | None:
        """Return the id of the Run that made this Output. None if this is not an Output."""
        return ref_target(self.field(OUTPUT_RUN, dict), digest_length) if self.is_output else None

    @property
    def as_run(self) -> StoredRun:
        """A typed view of this Run's fields. If this is not a Run, they all read as empty."""
        return StoredRun(as_dict(self.value) if self.is_run else {})

    def entries(self, digest_length: int) -> list[Entry]:
        """The files, subfolders and symlinks that a Directory lists."""
        return [_entry(as_dict(item), digest_length) for item in self.field("entries", list) or ()]

    def name_of_link(self, path: str) -> str:
        """Return a label for the Ref in the field `path`, such as `data` for a Run's `inputs.data`.

        The label is the name of an input, an output or a folder's entry. Otherwise it is `path`.
        """
        if self.is_run and (match := _INPUT(path)):
            return match[1] or str(json.loads(match[2]))
        if self.is_output and path == OUTPUT_RUN:
            return self.name
        if self.is_folder and (match := _ENTRY(path)) and self.field("entries", list):
            return str(self.field("entries", list)[int(match[1])].get("name", path))
        return path

    def works_from(self, path: str) -> bool:
        """Whether this is a Run, and the Ref at `path` is among its inputs or parameters."""
        return bool(self.is_run and _GIVEN_TO_A_RUN(path))


class Shape(Shaped):
    __slots__ = ("type", "value")

    def __init__(self, title: str | None, fields: dict[str, Any] | None = None) -> None:
        self.type, self.value = title, fields


def built_in_title(word: str) -> str:
    """Turn a class name as a user types it (`run`, `cas.run`) into its stored form, `cas.Run`."""
    title = _PREFIX + word.removeprefix(_PREFIX).capitalize()
    return FAILED_RUN if title.lower() == FAILED_RUN.lower() else title


def shape_of(manifest: Manifest | None) -> Shape:
    return Shape(manifest.title, manifest.value) if manifest else Shape(None)


def content_of(manifest: Manifest | None) -> Link | None:
    """Return the Ref to the content of an Output or a built-in data class, or else None.

    That is `value` in an Output, and `data` in a class such as File or Array.
    """
    shape = shape_of(manifest)
    field = shape.content_field if shape.is_output or shape.is_data else None
    return next((link for link in manifest.links if link.path == field), None) if manifest else None


def value_of(object_id: str, read: Callable[[str], Manifest | None]) -> tuple[str, Manifest | None]:
    """Return (id, manifest) of the artifact that an Output wraps, or of the object if no Output.

    An Output that wraps a BlobRef is returned itself, since a blob must not be read as a manifest.
    """
    manifest = read(object_id)
    while shape_of(manifest).is_output and (link := content_of(manifest)):
        if link.blob_size is not None:
            break
        manifest = read(object_id := link.id)
    return object_id, manifest


def _entry(entry: dict[str, Any], digest_length: int) -> Entry:
    name, kind, ref = entry.get("name"), entry.get("kind"), as_dict(entry.get("ref"))
    if kind == "symlink":
        return Entry(name, kind, entry.get("target"))
    text, size = ref.get("hash_str"), ref.get("blob_size")
    target = (digest_of(text, digest_length) or text) if isinstance(text, str) else None
    size = size if type(size) is int and size >= 0 else None
    return Entry(name, kind, target, size, entry.get("executable") is True)


def holds_cells(manifest: Manifest) -> bool:
    """Whether `manifest` is a Frame with row values in its fields, as release 1.0.0 wrote."""
    return manifest.title == FRAME and has_cells(as_dict(manifest.value.get("details")))


def has_cells(details: dict[str, Any]) -> bool:
    """Whether a Frame's `details` hold any value from the rows or their index.

    Row values belong in the blob: a copy can leave blobs out, but always takes every manifest.
    """
    specs = [details.get("index"), *as_dict(details.get("columns")).values()]
    return any(map(_column_has_cells, specs)) or _has_unused(as_dict(details.get("labels")))


def _column_has_cells(spec: Any) -> bool:
    return isinstance(spec, dict) and (
        ("labels" in spec and as_dict(spec["labels"]).get("values") != [])
        or as_list(spec.get("range"))[::2] not in ([], [0, 1])  # any but the rows' own numbers
        or len(str(spec.get("missing", ""))) > 1  # a letter for each missing cell
        or not _is_blank(as_dict(spec.get("dtype")).get("fill"))
        or any(map(_column_has_cells, [spec.get("dense"), spec.get("sorted")]))
        or any(map(_column_has_cells, as_list(spec.get("levels"))))
    )


def _is_blank(fill: Any) -> bool:
    """Whether a sparse column's fill value is zero or a missing value such as NaN."""
    match fill:
        case {"numpy": [str(dtype), _, [item]]}:
            return item in _BLANKS or ("8[" in dtype and item == -(2**63))  # the last is NaT
    return fill in _BLANKS


def _has_unused(labels: dict[str, Any], codes: Any = None) -> bool:
    """Whether a frame's column labels have unused levels or categories, as after slicing."""
    if "levels" in labels:
        levels = zip(as_list(labels["levels"]), as_list(labels.get("codes")), strict=False)
        return any(_has_unused(as_dict(level), used) for level, used in levels)
    categories = as_dict(as_dict(labels.get("dtype")).get("categories"))
    if categories and _has_unused(categories, labels.get("codes")):
        return True
    used = {code for code in as_list(codes) if type(code) is int and code >= 0}
    return codes is not None and len(used) < len(as_list(labels.get("codes", labels.get("values"))))
