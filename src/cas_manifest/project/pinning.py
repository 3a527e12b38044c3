"""Storing a file or folder, and choosing the id to pin: an Output, if a run made the bytes."""

import os
from collections.abc import Iterator

from cas_manifest.files.file_names import stored_name
from cas_manifest.files.intake.storing import store_contents, store_file
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import FILE, OUTPUT, Entry
from cas_manifest.format.writing import encode_output
from cas_manifest.graph.shape_reader import ShapeReader
from cas_manifest.project.comparing import is_executable
from cas_manifest.provenance.watched.origins import Origin, Origins
from cas_manifest.queries.traces import Places
from cas_manifest.store.store import Store
from cas_manifest.support.local_paths import marked_project
from cas_manifest.support.progress import Meter, ProgressCallback


def store_for_pin(
    store: Store, root: str, place: str, pinned: str | None, progress: ProgressCallback | None
) -> tuple[str, str | None]:
    """Store the file or folder at `place`. Return the id to pin, and the step that made it.

    If a recorded run made these bytes, the id is an Output's, which carries their lineage.
    Otherwise the step is None. `pinned` is the id that `casm.lock` has for this path now.
    """
    content, data = _store(store, place, progress)
    value, shapes = store.layout.id_of(data), ShapeReader(store)
    origins = Origins(store, Places(marked_project(root) or root))

    def has_content(origin: Origin) -> bool:
        is_output = bool(shapes.shape(origin.id).is_output)
        return is_output and origins.content(origin) == content.target

    def is_exact(origin: Origin) -> bool:
        whole = origins.entry(origin) if not origin.part and has_content(origin) else None
        return whole is not None and whole.executable == content.executable

    def candidates() -> Iterator[Origin]:
        yield from origins.written_at(place)
        # Do not credit a run that wrote equal bytes at another path if the file is empty, or is
        # already pinned without a run.
        if value == pinned or content.size == 0:
            return
        yield from origins.candidates(place, content.target)
        # A run in Python or in another clone leaves no hint here, but it has stored the value.
        if was_stored:
            yield from _outputs_of(shapes, value)

    with store.transaction() as tx:
        was_stored = not tx.missing([value], allow_omitted=False)
        tx.put_manifest(data, allow_missing=True)
        origin = next(filter(has_content, candidates()), None)
        if pinned and pinned != value and is_exact(kept := Origin(pinned, "")):
            origin = (
                origin
                if origin and origin != kept and _replaces(store, origin.id, pinned)
                else kept
            )
        if origin is None:
            return value, None
        target, output = origin.id, shapes.shape(origin.id)
        run = shapes.run_of(target)
        if not is_exact(origin):
            # With an Output of its own, a file is pulled without the rest of what the run wrote.
            tx.require([str(run)])
            data = encode_output(value, str(run), f"{output.name}:{origin.part}")
            target = tx.put_manifest(data, allow_missing=True).id
        return target, shapes.shape(run).name


def _store(store: Store, place: str, progress: ProgressCallback | None) -> tuple[Entry, bytes]:
    """Store the data of the file or folder at `place`, but not its top manifest.

    Return its entry and the bytes of that manifest, which the caller may store.
    """
    if os.path.isdir(place):
        data = store_contents(store, place, progress=progress, without_git=True)
        return Entry("", "folder", store.layout.id_of(data)), data
    status, name = os.stat(place), stored_name(os.path.basename(place))
    blob = store_file(store, place, Meter(progress, "Storing", status.st_size, "bytes"))
    entry = Entry(name, "file", blob.id, blob.size, is_executable(status))
    mode = {"executable": True} if entry.executable else {}
    return entry, encode_manifest(FILE, entry.as_a_file() | mode)


def _outputs_of(shapes: ShapeReader, value: str) -> list[Origin]:
    """The Outputs that refer to `value`, latest first."""
    from cas_manifest.graph.indexing import open_index

    with open_index(shapes.reader.store, [value]) as index:
        parents = [parent for parent, _ in index.referrers(value)]
        outputs = [parent for parent in parents if index.node(parent).type == OUTPUT]
    outputs.sort(key=lambda output: shapes.run(shapes.run_of(output)).started or "")
    return [Origin(output, "") for output in reversed(outputs)]


def _replaces(store: Store, output: str, pinned: str) -> bool:
    """Whether a newer Output of equal bytes is worth a change to the lock.

    It is if the pinned one is out of date, or if only the new one is known to be up to date, as
    after a step that was imported has run again.
    """
    from cas_manifest.queries.status import status

    def state(name: str) -> str:
        return status(store, name).artifacts[0].state

    old = state(pinned)
    return old == "outdated" or (old == "unknown" and state(output) == "current")
