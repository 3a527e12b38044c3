"""Turning stored manifests back into instances of the user's classes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, cast

from pydantic import BaseModel, ValidationError

from cas_manifest.errors import InvalidInputError, ManifestError
from cas_manifest.format.hashing import corrupt
from cas_manifest.format.manifest import Manifest, parse_manifest, title_of
from cas_manifest.format.shapes import FILE, OUTPUT, shape_of, value_of
from cas_manifest.graph.names import Name, resolve
from cas_manifest.graph.reader import read_node
from cas_manifest.models.decoding import decode_fields
from cas_manifest.registerable import Serializable
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.support.hashfs_types import HashFS

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


@dataclass(init=False)
class Registry(Generic[T]):
    """Loads manifests of the listed classes, and of no other."""

    fs: HashFS
    classes: list[type[Any]]

    def __init__(self, fs: HashFS, classes: Iterable[type[T]]) -> None:
        self.fs = fs
        self.classes = list(classes)
        self._by_title()

    def load(self, hash_str: Name) -> T:
        """Load the named manifest. For a run's Output, load the artifact that it wraps."""
        return cast(T, self._load(hash_str))

    def _by_title(self) -> dict[str, type[BaseModel]]:
        # Built at each use, because programs append to `classes`.
        by_title: dict[str, type[BaseModel]] = {}
        for cls in self.classes:
            if not (isinstance(cls, type) and issubclass(cls, BaseModel)):
                raise InvalidInputError(f"{cls!r} is not a subclass of Registerable.")
            if (other := by_title.setdefault(title_of(cls), cls)) is not cls:
                raise InvalidInputError(
                    f"{other.__module__}.{other.__qualname__} and {cls.__module__}."
                    f"{cls.__qualname__} are both stored as {title_of(cls)!r}. "
                    "Give one another title with model_config = ConfigDict(title=...)."
                )
        return by_title

    def _load(self, name: Name, *, through_outputs: bool = False) -> Any:
        by_title = self._by_title()
        store = as_store(self.fs)
        named = resolve(store, name)
        object_id, file = named.id, named.file
        manifest: Manifest | None
        if file:  # A file of a folder has no manifest of its own, and opens as a File.
            manifest = Manifest(FILE, file.as_a_file(), [])
        elif through_outputs or OUTPUT not in by_title:
            object_id, manifest = value_of(object_id, partial(self._read, store))
            if manifest is None or shape_of(manifest).is_output:
                raise ManifestError(
                    f"Not a serialized object: the value of the Output {object_id} is a blob, "
                    "not a manifest. `casm get` writes out its bytes."
                )
        else:
            manifest = self._read(store, object_id)
        if manifest.title not in by_title:
            raise ManifestError(
                f"Not a recognized class: {manifest.title} ({', '.join(by_title)}). "
                f"Add the class of {object_id} to the registry."
            )
        cls, fields = by_title[manifest.title], manifest.value
        if not shape_of(manifest).is_built_in:  # Pydantic 1 never wrote a built-in class.
            with suppress(RecursionError):  # Too deep for us, but pydantic may still read it.
                fields = decode_fields(cls, fields)
        return _validate(cls, fields)

    def _read(self, store: Store, object_id: str) -> Manifest:
        is_overridden = type(store).open is not Store.open or type(store).get is not Store.get
        if store.foreign is not None or is_overridden:  # A subclass's own code must see the read.
            with self.fs.open(object_id) as stream:
                data = stream.read()
            if store.layout.id_of(data) != object_id:
                raise corrupt(object_id, store.location)
            manifest = parse_manifest(data, store.layout.digest_length)
        else:
            manifest = read_node(store, object_id).manifest
        if manifest is None:
            raise ManifestError(f"Not a serialized object: {object_id} is a blob, not a manifest.")
        return manifest


class SerializableRegistry(Registry[Serializable[T]], Generic[T]):
    """A registry whose `open` also turns a manifest back into the value that was stored."""

    @contextmanager
    def open(self, hash_str: Name) -> Iterator[T]:
        """Load and unpack a value, and close it when the block ends."""
        manifest = self.load(hash_str)  # Not `_load`: a subclass may have overridden this.
        if isinstance(manifest, BaseModel) and title_of(type(manifest)) == OUTPUT:
            manifest = self._load(hash_str, through_outputs=True)
        if not isinstance(manifest, Serializable):
            raise ManifestError(
                f"{type(manifest).__name__} is not a Serializable, so it has no value to open. "
                "Use load."
            )
        value = manifest.unpack(self.fs)
        try:
            yield value
        finally:
            manifest.close(value)


def _validate(cls: type[M], fields: dict[str, Any]) -> M:
    validate = partial(cls.model_validate, fields, strict=False, by_alias=False, by_name=True)
    try:
        return validate()
    except ValidationError as error:
        # A model inside a union or a dataclass may have a new `Optional` field. Try it as None.
        gaps = [problem for problem in error.errors() if problem["type"] == "missing"]
        for gap in gaps:
            if isinstance(gap["input"], dict):
                gap["input"][gap["loc"][-1]] = None
        if gaps:
            with suppress(ValidationError):
                return validate()
        raise
