"""The one way to name an artifact: a Ref, an address, an id, an id prefix or a tag."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from cas_manifest.errors import AmbiguousNameError, InvalidInputError, UnknownNameError
from cas_manifest.format.ids import is_hex
from cas_manifest.ref import Ref
from cas_manifest.stores.base import Store
from cas_manifest.stores.tags.files import TagEvent, read_tag
from cas_manifest.support.hashfs_types import HashAddress

T = TypeVar("T")

MIN_PREFIX_LENGTH = 6

Name = str | Ref | HashAddress
Names = Name | Iterable[Name]


class Resolved(NamedTuple):
    """The id that a name means, and the tag with its history if the name was one."""

    id: str
    tag: str | None = None
    history: tuple[TagEvent, ...] = ()


def resolve(store: Store, name: Name) -> Resolved:
    """What `name` means. A full id is taken at its word: the object may be absent."""
    if isinstance(name, Ref | HashAddress):
        text = name.hash_str if isinstance(name, Ref) else name.id
        return Resolved(store.layout.digest_of(text) or text)
    if not isinstance(name, str):
        raise InvalidInputError(
            f"An artifact is named by a tag, an id, a Ref or a HashAddress, "
            f"not by {type(name).__name__}."
        )
    if digest := store.layout.digest_of(name):
        return Resolved(digest)

    file = read_tag(store, name)
    tagged = file.id
    prefix, matches = name.lower(), []
    if is_hex(prefix) and MIN_PREFIX_LENGTH <= len(prefix) < store.layout.digest_length:
        matches = sorted({stored.id for stored in store.objects.scan(prefix)})
    if tagged and matches:
        raise AmbiguousNameError(
            f"{name!r} is both a tag (of {tagged}) and the start of the id {matches[0]}. "
            "Give the full id."
        )
    if len(matches) > 1:
        raise AmbiguousNameError(
            f"{name!r} starts {len(matches)} ids, such as {matches[0]} and {matches[1]}. "
            "Give more digits."
        )
    if tagged:
        return Resolved(tagged, name, file.events)
    if matches:
        return Resolved(matches[0])
    hint = "`casm tag` lists the tags."
    if is_hex(prefix) and len(prefix) < MIN_PREFIX_LENGTH:
        hint = f"An id prefix needs {MIN_PREFIX_LENGTH} digits or more."
    raise UnknownNameError(f"{name[:200]!r} is no tag or id in {store.location}. {hint}")


def resolve_all(store: Store, names: Iterable[Names]) -> list[Resolved]:
    """Resolve names, each of which may also be a collection of names."""
    given: list[Name] = flattened(names)
    return list(dict.fromkeys(resolve(store, name) for name in given))


def flattened(arguments: Iterable[T | Iterable[T]]) -> list[T]:
    """Names that were given one by one, or in collections."""
    found: list[T] = []
    for each in arguments:
        single = isinstance(each, Name | bytes) or not isinstance(each, Iterable)
        found += [each] if single else each  # type: ignore[list-item,arg-type]
    return found
