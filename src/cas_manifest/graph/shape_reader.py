"""Reading the fields of manifests one id at a time, without their classes."""

from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import Shape, shape_of, value_of
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.reader import Reader
from cas_manifest.store.store import Store
from cas_manifest.support.progress import SILENT, Meter


class ShapeReader:
    """Reads an object by id, and returns it as a `Node`, a `Shape` or a `StoredRun`.

    A `Shape` gives a manifest's fields without importing its class. Each object is read only once.
    """

    def __init__(self, store: Store, meter: Meter = SILENT) -> None:
        self.reader = Reader(store, keep_manifests=True, remember=True, meter=meter)
        self.length = store.layout.digest_length

    def node(self, object_id: str) -> Node:
        return self.reader.node(object_id)

    def shape(self, object_id: str | None) -> Shape:
        return shape_of(self.node(object_id).manifest if object_id else None)

    def run(self, run_id: str | None) -> StoredRun:
        return self.shape(run_id).as_run

    def run_of(self, object_id: str) -> str | None:
        """The id of the Run that made an Output. For a Run, its own id."""
        object_id = self.shape(object_id).run(self.length) or object_id
        return object_id if self.shape(object_id).is_run else None

    def value_of(self, object_id: str) -> str:
        """The id of an Output's value. For any other object, its own id."""
        return value_of(object_id, lambda at: self.node(at).manifest)[0]
