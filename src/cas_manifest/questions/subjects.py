"""What a question is about: an artifact by name, or a local file or folder by its content."""

import os

from cas_manifest.errors import CasError, InvalidInputError, MissingObjectError, UnknownNameError
from cas_manifest.files.manifests import build_tree
from cas_manifest.files.scan import is_folder, path_text, scan_tree
from cas_manifest.format.hashing import Hashed
from cas_manifest.graph.names import Name, resolve
from cas_manifest.stores.base import Store
from cas_manifest.stores.objects import Stored
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.streams import read_source

Subject = Name | os.PathLike[str]


def identify(store: Store, subject: Subject, progress: ProgressCallback | None = None) -> str:
    """The id that `subject` means. A string is a path only if it is no tag or id."""
    if isinstance(subject, os.PathLike):
        return _id_of_path(store, os.fspath(subject), progress)
    try:
        return resolve(store, subject).id
    except UnknownNameError as error:
        if not isinstance(subject, str) or not os.path.lexists(os.path.expanduser(subject)):
            raise UnknownNameError(f"{error} Nor is there a file of that name.") from None
    return _id_of_path(store, subject, progress)


def unknown(store: Store, subject: Subject, object_id: str) -> CasError:
    """The error for a subject that the store neither holds nor refers to."""
    if isinstance(subject, os.PathLike) or (isinstance(subject, str) and os.path.exists(subject)):
        rule = "A file matches only if it was stored byte for byte, as `casm put` does."
        if os.path.isdir(subject):
            rule = "A folder matches only as a whole, with the same entries. Name a file in it."
        return MissingObjectError(
            f"Nothing in {store.location} has the content of {os.fspath(subject)} ({object_id}). "
            f"{rule}"
        )
    return store.objects.absences.error(object_id)


def _id_of_path(store: Store, path: str, progress: ProgressCallback | None) -> str:
    """The id of a file's bytes, or the id that storing a folder would give. Nothing is written."""
    layout, path = store.layout, path_text(path)

    def hashed(file: str) -> Stored:
        content = Hashed(read_source(file, meter), layout)
        return Stored(content.drain(), "", content.size)

    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise InvalidInputError(f"{path} is no file or folder, so it has no content to match.")
    if not is_folder(path):
        meter = Meter(progress, "Hashing", os.path.getsize(path), "bytes")
        return hashed(path).id
    scan = scan_tree(path, store.root, Meter(progress, "Listing"), follow_symlinks=False)
    meter = Meter(progress, "Hashing", scan.size, "bytes")
    data = build_tree(scan.folders, layout, lambda paths, _: list(map(hashed, paths)))
    return layout.new_hash(data).hexdigest()
