"""What a question is about: an artifact by name, or a local file by its content."""

import os
from collections.abc import Iterable
from functools import partial

from cas_manifest.errors import (
    CasError,
    InvalidInputError,
    MissingObjectError,
    SourceError,
    UnknownNameError,
)
from cas_manifest.stores.base import Store
from cas_manifest.stores.hashing import Hashed
from cas_manifest.stores.names import Name, resolve
from cas_manifest.stores.omitted import Omissions

Subject = Name | os.PathLike[str]
_CHUNK_BYTES = 1024 * 1024


def identify(store: Store, subject: Subject) -> str:
    """The id that `subject` means. A string is a file only if it is no tag or id."""
    if isinstance(subject, os.PathLike):
        return _id_of_file(store, os.fspath(subject))
    try:
        return resolve(store, subject).id
    except UnknownNameError as error:
        if not isinstance(subject, str) or not os.path.lexists(subject):
            raise UnknownNameError(f"{error} Nor is there a file of that name.") from None
    return _id_of_file(store, subject)


def each_subject(subjects: Iterable[Subject | Iterable[Subject]]) -> list[Subject]:
    """Subjects that were given one by one, or in collections."""
    found: list[Subject] = []
    for each in subjects:
        single = isinstance(each, Name | bytes) or not isinstance(each, Iterable)
        found += [each] if single else each  # type: ignore[list-item,arg-type]
    return found


def unknown(store: Store, subject: Subject, object_id: str) -> CasError:
    """The error for a subject that the store neither holds nor refers to."""
    if isinstance(subject, os.PathLike) or (isinstance(subject, str) and os.path.exists(subject)):
        return MissingObjectError(
            f"Nothing in {store.location} has the content of {os.fspath(subject)} ({object_id}). "
            "A file matches only if it was stored byte for byte, as `casm put` does."
        )
    return Omissions(store.backend).absence(object_id)


def _id_of_file(store: Store, path: str) -> str:
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidInputError(
            f"{path} is no regular file, so it has no content to match. "
            "For a folder, name a file in it, or the id that `casm put` gives."
        )
    try:
        with open(path, "rb") as file:
            return Hashed(iter(partial(file.read, _CHUNK_BYTES), b""), store.layout).drain()
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
