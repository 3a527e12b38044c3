"""Changing a tag, by one conditional write."""

from collections.abc import Callable

from cas_manifest.errors import StoreError
from cas_manifest.stores.base import Store
from cas_manifest.stores.tags.files import TagEvent, TagFile, read_tag
from cas_manifest.stores.tags.names import check_tag_name, tag_key

_REFUSALS_WITHOUT_A_RIVAL = 5


def change_tag(
    store: Store, name: str, target: str | None, decide: Callable[[TagFile], list[TagEvent]]
) -> str | None:
    """Add the events that `decide` gives, the last of which is to `target`. Gives the old value.

    `decide` may raise to refuse, and is asked again if someone else changes the tag meanwhile.
    """
    check_tag_name(name, store.layout)
    with store.writing() as writer:
        file = read_tag(store, name)
        events = decide(file)
        if target is not None:
            writer.announce({target, file.id or target})
            writer.require([target], allow_omitted=False)
        store.mark()
        writer.flush()
        refusals = 0
        while events:
            if file.id is not None:
                writer.claim([file.id])
            writer.confirm()
            data = file._replace(events=(*file.events, *events)).encode()
            if store.backend.swap(tag_key(name), data, file.version):
                break
            current = read_tag(store, name)
            if any(each.token == events[-1].token for each in current.events):
                break  # it was written, and the answer was lost
            refusals += current.version == file.version
            if refusals == _REFUSALS_WITHOUT_A_RIVAL:
                raise StoreError(
                    f"Cannot change the tag {name!r}: {store.location} refuses the conditional "
                    "write, though nobody else has changed it. Check that the server "
                    "supports If-Match."
                )
            file, events = current, decide(current)
    return file.id
