"""Recording each file that a watched command read as either source code or an input of its run."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from cas_manifest.errors import CasError
from cas_manifest.files.file_names import stored_name
from cas_manifest.files.intake.fingerprints import fingerprint
from cas_manifest.files.intake.storing import FileContent
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import FILE, Entry
from cas_manifest.graph.shape_reader import ShapeReader
from cas_manifest.provenance.draft import free_name
from cas_manifest.provenance.manifests import Reference
from cas_manifest.provenance.recorder import Recorder
from cas_manifest.provenance.source.capture import above_package, read_file
from cas_manifest.provenance.source.selection import MOST_BYTES_IN_A_FILE
from cas_manifest.provenance.watched.activity import Activity
from cas_manifest.provenance.watched.origins import MANY_FILES, Origin, Origins, grouped
from cas_manifest.provenance.watched.zones import (
    SMALL_TEXT_BYTES,
    Zone,
    holds_credentials,
    is_code,
    is_config,
    is_data,
)
from cas_manifest.queries.dependencies import digest
from cas_manifest.ref import BlobRef, ref_of_tag
from cas_manifest.serializers import File
from cas_manifest.support.local_paths import is_below

_SHORT_BYTES = 1024
_MOST_TO_LOOK_UP = 64


class Reading:
    """Adds each file that a command read to the current run, as source or as an input."""

    def __init__(
        self, run: Recorder, activity: Activity, declared: Collection[str], secret: Iterable[str]
    ) -> None:
        """`declared` are the paths given with --in or --ref, which are already inputs."""
        self._run = run
        self._activity = activity
        self._declared = [os.path.realpath(path) for path in declared]
        self._blobs = activity.blobs
        self._root = activity.places.root
        self._origins = Origins(run.store, activity.places)
        self.texts: dict[str, str] = {}
        """The content of each script or small text file that counts as source, by path."""
        self.private = set(map(os.path.realpath, secret))
        """The files that may contain a secret, which could be guessed from their hashes."""
        self.inputs: dict[str, str] = {}
        """Maps each discovered input's name to its portable path, such as `<project>/a.csv`."""

    def add_to_run(self, *, keep_source: bool) -> None:
        activity, data, built = self._activity, [], set()
        self.private.update(filter(holds_credentials, activity.read))
        for path in sorted(activity.read.keys() - self.private - activity.seen.appended):
            if not activity.is_own(path):
                self._hide_if_a_setting(path)
            elif is_code(path) or path in activity.seen.executed or path.endswith(".so"):
                if not self._keep_text(path, MOST_BYTES_IN_A_FILE):
                    built.add(path)
            elif not is_below(path, self._declared):
                data.append(path)
        # A program that an earlier step built is an input. Any other is only a dependency.
        rest = [path for path in self._link([*data, *built]) if path not in built]
        self._keep_small_text(filter(is_config, rest))
        groups = grouped((path for path in rest if path not in self.texts), self._root)
        alone = [path for path, files in groups.items() if files == [path]]
        self._keep_small_text(path for path in alone if activity.zones.of(path) is Zone.PROJECT)
        ignored = self._run.context.source.ignored([*alone, *self.texts])
        for path in {*alone, *self.texts}:
            self._hide_if_secret(path, path in ignored)
        if keep_source:
            self._add_source()
        for path, files in groups.items():
            if path not in self.texts:
                self._add_data(path, files)

    def _data_of(self, path: str) -> bytes | None:
        if before := self._activity.seen.before.get(path):
            return before.data
        with suppress(OSError):
            return Path(path).read_bytes()
        return None

    def _keep_text(self, path: str, most_bytes: int) -> bool:
        data = self._data_of(path) if self._activity.read[path].size <= most_bytes else None
        if data is not None and b"\0" not in data:
            self.texts[path] = data.decode(errors="replace")
        return path in self.texts

    def _keep_small_text(self, paths: Iterable[str]) -> None:
        for path in paths:
            if not is_data(self._activity.shown(path)):
                self._keep_text(path, SMALL_TEXT_BYTES)

    def _hide_if_a_setting(self, path: str) -> None:
        """Mark a short settings file, such as a dotfile in `~`, as `private`.

        Such a file may hold a secret, so its hash and size are left out of the run's inputs.
        """
        places, size = self._activity.places, self._activity.read[path].size
        is_a_setting = path.startswith((f"{places.home}/.", "/run/", f"{places.root}/.git/config"))
        is_short = is_a_setting and size <= _SHORT_BYTES and not is_code(path)
        if is_short and not is_below(path, filter(None, self._activity.zones.prefixes)):
            self.private.add(path)

    def _hide_if_secret(self, path: str, is_ignored: bool) -> None:
        activity, text = self._activity, self.texts.get(path)
        size, is_outside = activity.read[path].size, activity.zones.of(path) is Zone.OUTSIDE
        if text is None and size <= SMALL_TEXT_BYTES:
            text = (self._data_of(path) or b"").decode(errors="replace")
        is_unshared = is_ignored or (is_outside and not is_code(path))
        is_short = size <= _SHORT_BYTES and not is_data(activity.shown(path))
        if (is_unshared and is_short) or (text and self._run.context.secrets.find_in_source(text)):
            self.private.add(path)

    def _add_source(self) -> None:
        source, activity = self._run.context.source, self._activity

        def read(path: str) -> FileContent:
            before = activity.seen.before.get(path)
            return FileContent(before.data or b"") if before else read_file(path)

        wanted = (p for p in self.texts if is_code(p) or activity.zones.of(p) is Zone.PROJECT)
        imported_as = {path: os.path.relpath(path, above_package(path)) for path in wanted}
        source.add({path: source.name_of(path, name) for path, name in imported_as.items()}, read)
        # Drop outputs that git tracks. If a redo restored them as source, make would skip them.
        for path in activity.changed - activity.read.keys():
            source.files.pop(source.name_of(path), None)

    def _link(self, paths: list[str]) -> list[str]:
        """Find the stored artifacts that these files came from, and add those as inputs.

        Return the files for which no artifact was found.
        """
        blobs, origins = self._blobs, self._origins
        known = [path for path in paths if path in blobs]
        is_few = len(known) <= _MOST_TO_LOOK_UP
        groups = {path: [path] for path in known} if is_few else grouped(known, self._root)
        contents = {p: blobs[p].id if p in blobs and blobs[p].size else None for p in groups}
        origins.prefetch(contents)
        found: dict[str, dict[str, Origin]] = {}
        for top, files in groups.items():
            for candidate in origins.candidates(top, contents[top]):
                inside = {path: candidate.below(path[len(top) :]) for path in files}
                equal = {p: at for p, at in inside.items() if origins.content(at) == blobs[p].id}
                found.setdefault(candidate.id, {}).update(equal)
                if not (files := [path for path in files if path not in equal]):
                    break
        linked: set[str] = set()
        for equal in found.values():
            for top, files in grouped(equal, self._root).items():
                origin, rest = equal[files[0]], stored_name(files[0][len(top) :])
                part = f"/{origin.part}".removesuffix(rest).strip("/")
                if self._use(top, Origin(origin.id, part)):
                    linked.update(files)
        return [path for path in paths if path not in linked]

    def _use(self, path: str, origin: Origin) -> bool:
        run, name = self._run, self._free_name(path)
        try:
            run.use(name, ref_of_tag(None, origin.id, origin.part))
        except CasError:  # gc has just deleted the artifact.
            return False
        shapes = ShapeReader(run.store)
        maker = shapes.run_of(origin.id)
        # A step that updates its own last output resumes that Run, or it would always be outdated.
        if maker and path in self._activity.changed and shapes.run(maker).step == run.step:
            run.draft.inputs[name].resumed_run = ref_of_tag(None, maker)
        self.inputs[name] = self._activity.places.name_of(path)
        return True

    def _free_name(self, path: str) -> str:
        return free_name(stored_name(self._activity.shown(path)), self._run.draft.inputs)

    def _add_data(self, path: str, files: list[str]) -> None:
        """Add a file or folder of unknown origin as an input. `files` are those read from it.

        If the store has the same data, the input is its id. Otherwise it is a path and a hash.
        """
        blobs, is_file = self._blobs, files == [path]
        with suppress(CasError):
            stored = self._stored_file(path) if is_file else self._stored_folder(path, files)
            if stored and self._use(path, Origin(stored, "")):
                return
        size = sum(self._activity.read[file].size for file in files)
        reference = Reference(
            location=path or "/", kind="file" if is_file else "folder", fingerprint=None
        )
        if path not in self.private:
            reference.files, reference.size = len(files), size
            ids = {file[len(path) :]: blobs[file].id for file in files if file in blobs}
            if is_file:
                reference.fingerprint = ids.get("")
            else:
                reference.read = digest(*(f"{name}\0{ids[name]}" for name in sorted(ids)))
        self._run.add_reference(name := self._free_name(path), reference)
        self.inputs[name] = self._activity.places.name_of(path)

    def _stored_file(self, path: str) -> str | None:
        store, blob, source = self._run.store, self._blobs.get(path), self._run.context.source
        if not (blob and blob.size and store.exists(blob.id)):
            return None
        entry = Entry(stored_name(os.path.basename(path)), "file", blob.id, blob.size)
        file_id = store.layout.id_of(encode_manifest(FILE, entry.as_a_file()))
        if store.exists(file_id):
            return file_id
        if source.name_of(path) in source.files:  # Its bytes are only there as some run's source.
            return None
        return File(name=entry.name, data=BlobRef(blob.id, blob.size)).self_dump(store).id

    def _stored_folder(self, path: str, files: list[str]) -> str | None:
        """Return the id of the local folder `path` if the store has an equal one, or else None.

        A sample of `files` is looked up first, to avoid hashing a folder that the store lacks.
        """
        store, blobs = self._run.store, self._blobs
        sample = {blobs[file].id for file in files[:MANY_FILES] if file in blobs}
        is_unchanged = self._activity.changed.isdisjoint(files)
        if is_below(self._root, [path]) or not is_unchanged or store.objects.lacking(sample):
            return None
        folder_id = fingerprint(store, path, follow_symlinks=False, exclude=()).fingerprint
        origin = self._origins.holding(path, folder_id)
        if origin and not origin.part:
            return origin.id
        return folder_id if store.exists(folder_id) else None
