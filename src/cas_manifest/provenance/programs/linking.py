"""Connecting the lineage of two commands when one reads a path that the other wrote."""

import os
from functools import cached_property
from itertools import islice
from pathlib import Path

from cas_manifest.files.intake.fingerprints import fingerprint
from cas_manifest.graph.shape_reader import ShapeReader
from cas_manifest.provenance.draft import Result
from cas_manifest.provenance.programs.command import Command
from cas_manifest.provenance.recorder import Recorder
from cas_manifest.provenance.watched.origins import MANY_FILES, Origin, Origins
from cas_manifest.provenance.watched.outputs import leaves_of
from cas_manifest.queries.traces import Places
from cas_manifest.ref import Ref, ref_of_tag
from cas_manifest.store.store import Store
from cas_manifest.support.local_paths import paths_under


def local_content(store: Store, path: str) -> str:
    """Return the id that the file or folder at `path` would have if it were stored as an input."""
    return fingerprint(store, path, follow_symlinks=False).fingerprint


class Links:
    def __init__(self, store: Store, command: Command, root: str) -> None:
        self._store = store
        self._command = command
        self._root = root

    @cached_property
    def _places(self) -> Places:
        return Places(self._root)

    @cached_property
    def _origins(self) -> Origins:
        return Origins(self._store, self._places)

    def add_local_inputs(self, run: Recorder) -> None:
        """Record each `--in NAME=./path` as the artifact that it came from, or else store it."""
        for name, path in self._command.local_inputs.items():
            origin = self._origins.holding(os.path.realpath(path), local_content(self._store, path))
            run.use(name, ref_of_tag(None, *origin) if origin else Path(path))
            run.draft.local_inputs[name] = path

    def newer(self, result: Result) -> dict[str, Ref]:
        """Return, by input name, newer Outputs that should replace the inputs of a cached result.

        An Output qualifies if a later run wrote the same bytes at the input's path. Without this,
        the lineage of a skipped step would still lead to the outdated run.
        """
        run, origins, newer = result.run, self._origins, {}
        paths = {name: os.path.realpath(path) for name, path in (run.local_inputs or {}).items()}
        for name, path in run.observed.inputs.items() if run.observed else ():
            paths[name] = self._places.path_of(path)
        origins.prefetch(dict.fromkeys(paths.values()))
        for name in paths.keys() & run.inputs.keys() - set(run.resumed_from or ()):
            if not (written := origins.written_at(paths[name])):
                continue
            then = Origin(run.inputs[name].hash_str, (run.input_parts or {}).get(name, ""))
            reference = ShapeReader(self._store).shape(then.id)
            content = origins.content(then) or reference.field("fingerprint", str)
            equal = (now for now in written if content and origins.content(now) == content)
            if (now := next(equal, then)) != then and Ref(now.id) not in result.outputs.values():
                newer[name] = ref_of_tag(None, *now)
        return newer

    def announce(self, result: Result) -> None:
        """Save the local path of each output in the store.

        A later command that reads such a path then gets this run in its lineage.
        """
        placed: dict[str, tuple[str, list[str]]] = {}
        for name, output in result.outputs.items():
            if name in self._command.outputs:
                top = os.path.realpath(self._command.outputs[name])
                files = list(islice(paths_under(top), MANY_FILES + 1))
                placed[output.hash_str] = top, files if len(files) <= MANY_FILES else []
            else:
                root = self._places.root
                placed[output.hash_str] = root, list(leaves_of(self._store, output.hash_str, root))
        self._origins.announce(result.id, placed)
