"""Data locations inside a store: `casm://NAME`, or `STORE#casm://NAME` for another store."""

from cas_manifest.errors import ManifestError, UnknownNameError
from cas_manifest.format.manifest import Manifest
from cas_manifest.format.shapes import value_of
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import split
from cas_manifest.graph.noting import entry_or_none
from cas_manifest.graph.reader import read_node
from cas_manifest.settings import Settings
from cas_manifest.store.opening import open_store
from cas_manifest.store.store import Store

NO_SUCH_PATH = "no such path"
_SCHEME = "casm://"


def url_of(name: str, store_location: str | None) -> str:
    return f"{store_location}#{_SCHEME}{name}" if store_location else f"{_SCHEME}{name}"


def is_in_a_store(location: str) -> bool:
    return location.startswith(_SCHEME) or f"#{_SCHEME}" in location


def store_at(location: str) -> Store:
    return open_store(location, **Settings().command_options(location))


def content_of_url(store: Store, url: str) -> str | None:
    """Return the fingerprint of what a `casm://` URL names now, or None if it names nothing."""
    location, _, name = url.partition(_SCHEME)
    source = store_at(location.removesuffix("#")) if location else store
    try:
        whole, path = split(source, name)
    except UnknownNameError:
        return None
    return content_at(source, whole.id, path)


def content_at(store: Store, object_id: str, path: str) -> str:
    """Return a fingerprint of the content at `path` in an artifact, whichever run made it."""
    folders = Folders(store)
    try:
        top = folders.top(object_id)
    except ManifestError:  # It is no file or folder.
        return read_value(store, object_id)[0]
    if (entry := entry_or_none(folders, top, path)) is None:
        return NO_SUCH_PATH
    return f"{entry.target}{' executable' * bool(entry.executable)} {entry.name}".strip()


def read_value(store: Store, object_id: str) -> tuple[str, Manifest | None]:
    """Like `value_of`, but reads from `store`, and raises if an object is absent."""
    return value_of(object_id, lambda target: read_node(store, target).manifest)
