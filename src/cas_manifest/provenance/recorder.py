"""The object through which a step loads its inputs, and saves and logs its results."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from cas_manifest.errors import InvalidInputError
from cas_manifest.files.intake.fingerprints import fingerprint, full_location
from cas_manifest.format.layout import short
from cas_manifest.graph.names import Name, check_settable, resolve
from cas_manifest.operations.tag import Tags
from cas_manifest.provenance.draft import DraftInput, Result, RunDraft, store_run
from cas_manifest.provenance.lifecycle import RunLifecycle
from cas_manifest.provenance.manifests import Reference, Shards, run_table
from cas_manifest.provenance.ranks.sharing import own_shard
from cas_manifest.provenance.saving import (
    Serializer,
    check_serializer,
    dump,
    dump_input,
    is_built_in,
    part_of,
    resolve_input,
    unpack,
)
from cas_manifest.provenance.values import check_name, snapshot
from cas_manifest.ref import BlobRef, Ref, asked_as, ref_of_tag
from cas_manifest.registerable import Registerable, Serializable
from cas_manifest.registry import Registry
from cas_manifest.store.journal import unnoted
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import as_html

Classes = Iterable[type[Registerable]]


@public
class Recorder(RunLifecycle):
    """An open run, as `record_run` gives it. Threads may share it.

    Whatever it has used or saved is safe from gc until it ends.
    """

    @unnoted()
    def use(self, name: str, artifact: Name | os.PathLike[str]) -> Ref:
        """Record an input without unpacking it. A `Path` is stored first."""
        ref = self._acquire(name, artifact)
        resolve(self.store, part_of(ref))
        self._add_input(name, ref, artifact)
        return ref

    @unnoted()
    def load(
        self,
        name: str,
        artifact: Name | os.PathLike[str],
        classes: Classes = (),
        *,
        columns: Sequence[Any] | None = None,
        names: Sequence[str] | None = None,
        verify: bool = True,
        shard: bool = False,
    ) -> Any:
        """Record an input and give its value, which is closed when the run ends.

        `classes` adds to the built-in ones. A manifest that is not a `Serializable` is returned as
        it is. `columns`, `names` and `verify` are passed to its `unpack`, to read only a part.
        With `shard`, each rank gets the part that it saved.
        """
        from cas_manifest.serializers import BUILTINS

        ref = self._acquire(name, artifact)
        # Record a plain Ref. gc and copy would not follow a BlobRef to what the value refers to.
        tag, part = asked_as(ref)
        ref = ref_of_tag(tag, ref.hash_str, part)
        known: list[type[Registerable]] = [*BUILTINS, Reference, Shards, *classes]
        with self._lease.reading():
            value: Any = Registry(self._fs, known).load(part_of(ref))
            if shard:
                value = Registry(self._fs, known).load(own_shard(value, name))
        if isinstance(manifest := value, Serializable):
            options = {"columns": columns, "names": names, "verify": None if verify else False}
            # Trust the local cache only for built-in classes. A user's class may read objects that
            # this run has not protected from gc.
            with self._lease.reading() if type(manifest) in BUILTINS else nullcontext():
                value = unpack(self._fs, manifest, **options)
            self._loaded.callback(manifest.close, value)
        self._add_input(name, ref, artifact)
        return value

    @unnoted()
    def reference(
        self,
        name: str,
        location: str | os.PathLike[str],
        *,
        progress: ProgressCallback | None = None,
    ) -> Ref:
        """Record a file, folder or bucket prefix as an input by its hash, without storing it."""
        self._require_open()
        check_name("An input's name", name)
        found = fingerprint(self.store, location, progress)
        return self.add_reference(name, Reference(**found._asdict()))

    @unnoted()
    def save(
        self,
        name: str,
        value: Any,
        serializer: Serializer | None = None,
        *,
        tag: str | None = None,
        shard: bool = False,
    ) -> Ref:
        """Store `value` as the output `name`, and return the value's Ref.

        That Ref does not lead to this run. For one that does, use `outputs` after the run.

        Without a `serializer`, a built-in one is picked by type, but never `Pickled`. A manifest
        is stored as it is, and a Ref stands for its target. `tag` is set when the run has ended.
        With `shard`, every rank saves its own part, and the output is their `Shards`.
        """
        self._require_open()
        check_name("An output's name", name)
        check_serializer(serializer)
        if tag is not None:
            check_settable(self.store, tag)
        if shard:
            self.ranks.require_all()
        with self._lease.transaction(defer=is_built_in(value, serializer)):
            ref = self._keep(dump(self._fs, value, serializer))
        self._require_open()
        self.draft.add_value(name, ref)
        if shard:
            self.draft.shards[name] = [ref]
        if tag is not None:
            self.tag(tag, name)
        return ref

    @unnoted()
    def checkpoint(
        self,
        name: str,
        value: Any,
        serializer: Serializer | None = None,
        tag: str | None = None,
        *,
        shard: bool = False,
    ) -> Ref:
        """Store and tag `value` at once, with the run's record so far, and return its Ref.

        It survives if the process is killed, and is not an output of the run. The default tag is
        `checkpoints/STEP/NAME`, and only the tag keeps it from gc. With `shard`, every rank must
        make the call with its own part, and the tag is set once all parts are stored.
        """
        self._require_open()
        check_name("A checkpoint's name", name)
        check_serializer(serializer)
        tag = f"checkpoints/{self.step}/{name}" if tag is None else tag
        check_settable(self.store, tag)

        def complete() -> RunDraft:
            stored = dump(self._fs, value, serializer)
            ref = stored if isinstance(stored, Ref) else Ref(stored)
            draft = replace(self._complete(), values={name: ref}, tags={tag: name}, checkpoint=True)
            return replace(draft, shards={name: [ref]} if shard else {})

        def commit(draft: RunDraft) -> Result:
            result = store_run(self._fs, draft)
            if shard:
                Tags(self.store)[tag] = result.outputs[name]
            else:
                self.ranks.tag_checkpoint(tag, draft.values[name], result.outputs[name])
            return result

        result = None
        if shard:
            self.ranks.require_all()
            result = self.ranks.record(f"the checkpoint {name!r} at {tag!r}", complete, commit)
        if not result:
            with self.store.transaction():
                result = commit(complete())
        self._checkpoints.add(result.outputs[name].hash_str)
        return result.outputs[name]

    def log(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record metrics. A later value replaces an earlier one of the same name."""
        self._require_open()
        for values in (named,) if metrics is None else (metrics, named):
            self.draft.metrics.update(self._snapshot("metrics", values))

    def track(
        self, values: Mapping[str, Any] | None = None, /, step: Any = None, **named: Any
    ) -> None:
        """Add a point to each named curve, as in `track(loss=0.3)`. The last value is a metric.

        Without `step`, each curve goes on from its own last step, and starts at 0.
        Values are kept as 64-bit floats. Reading a tensor on a GPU waits for the GPU.
        """
        self._require_open()
        if values is not None and not hasattr(values, "items"):
            raise InvalidInputError(
                f"track takes a dict such as {{'loss': 0.3}}, not {values!r:.80}."
            )
        self.tracker.add({**values, **named} if values and named else values or named, step)

    @unnoted()
    def tag(self, tag: str, output: str | None = None) -> None:
        """Once the run is recorded, point `tag` at a saved output, or else at the Run itself."""
        self._require_open()
        check_settable(self.store, tag)
        if output is not None and output not in self.draft.values:
            raise self.draft.error(f"has saved no output {output!r}.")
        self.draft.tags[tag] = output

    @property
    def outputs(self) -> dict[str, Ref]:
        """The Outputs, once the block has ended. Pass these to later steps to keep the history."""
        return dict(self.result.outputs)

    @property
    def ref(self) -> Ref:
        """The Ref of the Run, once the block has ended."""
        return Ref(self.result.id)

    def set_params(self, params: object) -> None:
        self.draft.params = self.context.without_secrets(self._snapshot("params", params))

    @unnoted()
    def add_reference(self, name: str, reference: Reference, *, is_argument: bool = False) -> Ref:
        with self._lease.transaction(defer=True):
            ref = self._keep(reference.self_dump(self._fs))
        self._require_open()
        used = DraftInput(ref, reference=reference, is_path_argument=is_argument)
        self.draft.add_input(name, used)
        return ref

    def __repr__(self) -> str:
        state = "recorded" if self._result else "failed" if self._ended else "open"
        return f"<{state} run of {self.step!r}>"

    def _repr_html_(self) -> str:
        draft = self.draft
        made = {
            name: " ".join([*draft.tags_of(name), short(ref.hash_str)])
            for name, ref in (self._result.outputs if self._result else draft.values).items()
        }
        table = run_table(draft.params, draft.metrics, draft.input_refs, draft.input_tags, made)
        return as_html(table, repr(self)[1:-1])

    def _snapshot(self, field: str, values: object) -> dict[str, Any]:
        plain, targets = snapshot(field, values, self.store.layout.digest_length)
        self.protect(targets)
        return plain

    def _acquire(self, name: str, artifact: Name | os.PathLike[str]) -> Ref:
        self._require_open()
        check_name("An input's name", name)
        if isinstance(artifact, os.PathLike):
            with self._lease.transaction():
                return self._keep(dump_input(self._fs, Path(artifact)))
        ref = resolve_input(self.store, artifact)
        self._keep(ref)
        return ref

    def _add_input(self, name: str, ref: Ref, artifact: Name | os.PathLike[str]) -> None:
        self._require_open()
        tag, part = asked_as(ref)
        path = full_location(artifact) if isinstance(artifact, os.PathLike) else None
        resumed = self._own_checkpoint(ref) if type(ref) is Ref else None
        self.draft.add_input(name, DraftInput(ref, tag, part, path, resumed_run=resumed))

    def _keep(self, artifact: Name) -> Ref:
        object_id = resolve(self.store, artifact).id
        self.protect({object_id})
        return artifact if isinstance(artifact, BlobRef) else Ref(object_id)
