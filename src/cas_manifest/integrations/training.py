"""What the trainers' adapters share: the run, its tags, and its checkpoints."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any

from cas_manifest.errors import InvalidInputError, UnreachableError
from cas_manifest.files.getting import find_run
from cas_manifest.files.intake.scan import is_folder
from cas_manifest.files.intake.storing import store_tree
from cas_manifest.files.keeping import local_path
from cas_manifest.format.manifest import ref_target
from cas_manifest.format.runs import StoredRun
from cas_manifest.graph.names import Name, check_settable
from cas_manifest.operations.tag import Tags
from cas_manifest.provenance.draft import RunDraft
from cas_manifest.provenance.recorder import Recorder
from cas_manifest.provenance.recording import open_run
from cas_manifest.provenance.saving import resolve_input
from cas_manifest.provenance.values import check_name
from cas_manifest.queries.stored_names import read_value
from cas_manifest.ref import Ref
from cas_manifest.serializers import serializer_for
from cas_manifest.store.opening import as_store, open_store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.streams import FilePath
from cas_manifest.support.text import some_of

# The first pattern overrules any .casmignore, which could leave out what a resume needs.
# transformers pickles its arguments, hub_token among them, into a file that it never reads.
_LEFT_OUT = ("!*", "/training_args.bin")
_MAY_DIFFER = {"defaults", "output_dir"}


class TrainingRecord:
    """Records each training as a run of `step`, whose model gets `tag` (default `models/STEP`).

    `inputs` names the data, each as for `run.use`. `params` adds to the trainer's own.
    Checkpoints go to `checkpoints/TAG`, so give trainings that run side by side a tag each.
    """

    def __init__(
        self,
        store: HashFS | FilePath,
        step: str = "train",
        *,
        inputs: Mapping[str, Name | os.PathLike[str]] | None = None,
        tag: str | None = None,
        params: Mapping[str, Any] | None = None,
        source: bool = True,
    ) -> None:
        self.store = as_store(store) if isinstance(store, HashFS) else open_store(store)
        check_name("A step's name", step)
        self.step, self.tag = step, f"models/{step}" if tag is None else tag
        check_settable(self.store, self.tag)
        self.run: Recorder | None = None
        """The open run, on rank 0."""
        self._checkpoint_tag = f"checkpoints/{self.tag}"
        self._best_tag = f"{self._checkpoint_tag}/best"
        self._checkpoint: Ref | None = None
        self._params, self._source = dict(params or {}), source
        # A tag is resolved now, when the script reads its data, since it may move meanwhile.
        self._inputs = {
            name: data if isinstance(data, os.PathLike) else resolve_input(self.store, data)
            for name, data in (inputs or {}).items()
        }

    def last_checkpoint(self) -> str | None:
        """Return a local path of the checkpoint to resume from, or None if there is none.

        A training that has finished leaves nothing to resume.
        """
        ref, model = map(Tags(self.store).get, (self._checkpoint_tag, self.tag))
        if not (ref and (run := self._run_of(ref)) and run.is_checkpoint):
            return None
        # A training that began later has finished without a checkpoint of its own.
        last = self._run_of(model) if model else None
        if last and self.tag in last.given_tags and str(last.started) > str(run.finished):
            return None
        return str(local_path(self.store, ref))

    def _run_of(self, ref: Ref) -> StoredRun | None:
        with suppress(InvalidInputError):  # A value with no history has no run.
            return find_run(self.store, ref)[1]
        return None

    @contextmanager
    def _recording(self, params: Mapping[str, Any]) -> Iterator[Recorder]:
        params = {**params, **self._params}
        with open_run(self.store, self.step, params, None, source=self._source) as run:
            self.run, self._checkpoint = run, None
            run.draft.planned_tags.append(self.tag)
            try:
                for name, data in self._inputs.items():
                    run.use(name, data)
                yield run
            finally:
                self.run = None

    def _put(self, value: Any) -> Ref:
        if isinstance(value, Path) and is_folder(value):
            return Ref(store_tree(self.store, value, exclude=_LEFT_OUT))
        return Ref(serializer_for(value).dump(value, self.store))

    def _use(self, run: Recorder, name: str, value: Any) -> Ref:
        """Store a model or checkpoint, record it as the input `name`, and return its Ref.

        If the model's tag or a checkpoint tag has equal content, the input is that tag's target, so
        that lineage reaches the run that made it.
        """
        tags = Tags(self.store)
        with self.store.transaction():
            stored = self._put(value)
            known = filter(None, map(tags.get, (self._checkpoint_tag, self._best_tag, self.tag)))
            equal = (
                at for at in known if read_value(self.store, at.hash_str)[0] == stored.hash_str
            )
            run.use(name, next(equal, stored))
        return stored

    def _resume(self, run: Recorder, path: FilePath) -> None:
        stored = self._use(run, "checkpoint", Path(path))
        old = self._run_of(run.draft.inputs["checkpoint"].ref)
        if not (old and old.is_checkpoint):
            return
        self._checkpoint = stored
        if changed := self._changes(old, run.draft):
            warnings.warn(
                f"The checkpoint was made with another {some_of(changed)}. If this is not the "
                f"same training, give it another tag than {self.tag}.",
                stacklevel=1,
            )

    def _changes(self, old: StoredRun, new: RunDraft) -> list[str]:
        """The names of what differs between two trainings: the step, parameters and data."""
        changed = ["step"] if old.step != new.step else []
        for name in sorted({*old.params, *new.params} - _MAY_DIFFER):
            if repr(old.params.get(name)) != repr(new.params.get(name)):
                changed.append(name)
        for name, used in new.inputs.items():
            then = ref_target(old.inputs.get(name), self.store.layout.digest_length)
            if name != "checkpoint" and then and then != used.ref.hash_str:
                changed.append(f"input {name}")
        return changed

    def _save_checkpoint(self, run: Recorder, path: FilePath, *, last: bool, best: bool) -> None:
        if not (last or best):
            return
        try:
            with self.store.transaction():
                stored = self._put(Path(path))
                # Tag the best first. If the process is killed between the two tags, the resumed
                # training makes this checkpoint again.
                for tag in [self._best_tag] * best + [self._checkpoint_tag] * last:
                    run.checkpoint("checkpoint", stored, tag=tag)
            self._checkpoint = stored if last else self._checkpoint
        except UnreachableError as error:  # The trainer has its own copy, and can go on.
            warnings.warn(f"The checkpoint {path} was not stored. {error}", stacklevel=1)

    def _save_model(self, run: Recorder, model: Any) -> None:
        with self.store.transaction():
            run.save("model", self._put(model), tag=self.tag)
        # Make it an output of the finished run, so that `last_checkpoint` no longer offers it.
        if self._checkpoint:
            run.save("checkpoint", self._checkpoint, tag=self._checkpoint_tag)


def track(run: Recorder, values: Mapping[str, Any], step: int | None) -> None:
    """Add numbers to their curves, and keep any other value as a metric."""
    numbers = {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,))
    }
    run.track(numbers, step=step)
    run.log({name: value for name, value in values.items() if name not in numbers})


def with_defaults_apart(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `values` with those that equal their default nested under "defaults".

    Trainers turn an unset None into False or an empty list, so those count as equal to None.
    """
    untouched = {
        name: value
        for name, value in values.items()
        if name in defaults
        and (value == defaults[name] or (defaults[name] is None and _is_unset(value)))
    }
    chosen = {name: value for name, value in values.items() if name not in untouched}
    return chosen | {"defaults": untouched}


def _is_unset(value: Any) -> bool:
    return value is False or value == []
