"""Recording a run while its code executes."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cas_manifest.errors import AccessDeniedError, InvalidInputError, UnknownNameError
from cas_manifest.graph.names import Name, resolve
from cas_manifest.operations.tag import Tags
from cas_manifest.provenance.context import code_folders, find_code, find_environment
from cas_manifest.provenance.manifests import Output, Run, Times
from cas_manifest.provenance.values import check_name, snapshot
from cas_manifest.ref import BlobRef, Ref
from cas_manifest.registerable import Registerable, Serializable
from cas_manifest.registry import Registry
from cas_manifest.stores.hold import Hold, holding
from cas_manifest.stores.opening import as_store
from cas_manifest.stores.tags.names import check_tag_name
from cas_manifest.stores.writable import check_taggable, check_writable
from cas_manifest.support.hashfs_types import HashAddress, HashFS

Classes = Iterable[type[Registerable]]
Serializer = type[Serializable[Any]]

_current: ContextVar["Recorder | None"] = ContextVar("run", default=None)


class Recorder:
    """An open run, as `record_run` gives it. Threads may share it.

    All that it has used or saved is safe from gc until it ends.
    """

    def __init__(
        self, fs: HashFS, step: str, params: Mapping[str, Any], hold: Hold, opened: ExitStack
    ) -> None:
        self.step = step
        self._fs = fs
        self._store = hold.store
        self._hold = hold
        self._opened = opened
        self._lock = threading.RLock()
        self._ended = False
        self._inputs: dict[str, Ref] = {}
        self._values: dict[str, Ref] = {}
        self._metrics: dict[str, Any] = {}
        self._tags: dict[str, str | None] = {}
        self._recorded: tuple[Ref, dict[str, Ref]] | None = None
        self._params = self._snapshot("params", params)

    def use(self, name: str, artifact: Name | os.PathLike[str]) -> Ref:
        """Record an input without unpacking it. A `Path` is stored first."""
        ref = self._acquire(name, artifact)
        self._note("input", self._inputs, name, ref)
        return ref

    def load(self, name: str, artifact: Name | os.PathLike[str], classes: Classes = ()) -> Any:
        """Record an input and give its value, which is closed when the run ends.

        `classes` adds to the built-in ones. A manifest that is no `Serializable` comes as it is.
        """
        from cas_manifest.serializers import BUILTINS

        # Never a BlobRef, which would hide from gc and copy all that the loaded value refers to.
        ref = Ref(self._acquire(name, artifact).hash_str)
        value: Any = Registry(self._fs, [*BUILTINS, *classes]).load(ref)
        if isinstance(manifest := value, Serializable):
            value = manifest.unpack(self._fs)
            self._opened.callback(manifest.close, value)
        self._note("input", self._inputs, name, ref)
        return value

    def save(
        self, name: str, value: Any, serializer: Serializer | None = None, *, tag: str | None = None
    ) -> Ref:
        """Store an output now, and give the Ref of its value, which carries no history.

        Without a `serializer`, a built-in one is picked by type, but never `Pickled`. A manifest
        is stored as it is, and a Ref stands for its target. `tag` is set when the run has ended.
        """
        self._require_open()
        check_name("An output's name", name)
        check_serializer(serializer)
        if tag is not None:
            check_tag_name(tag, self._store.layout)
        with self._store.writing():
            ref = self._keep(self._dump(value, serializer))
        self._note("output", self._values, name, ref)
        if tag is not None:
            self.tag(tag, name)
        return ref

    def log(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record metrics. A later value replaces an earlier one of the same name."""
        self._require_open()
        for values in (named,) if metrics is None else (metrics, named):
            self._metrics.update(self._snapshot("metrics", values))

    def tag(self, tag: str, output: str | None = None) -> None:
        """Once the run is recorded, point `tag` at a saved output, or else at the Run itself."""
        self._require_open()
        check_tag_name(tag, self._store.layout)
        if output is not None and output not in self._values:
            raise InvalidInputError(f"The run of {self.step!r} has saved no output {output!r}.")
        self._tags[tag] = output

    @property
    def outputs(self) -> dict[str, Ref]:
        """After the block: the Output of each saved value. Pass these on, to keep the history."""
        return dict(self._result()[1])

    @property
    def ref(self) -> Ref:
        """After the block: the Run."""
        return self._result()[0]

    def __repr__(self) -> str:
        state = "recorded" if self._recorded else "failed" if self._ended else "open"
        return f"<{state} run of {self.step!r}>"

    def _result(self) -> tuple[Ref, dict[str, Ref]]:
        if self._recorded is None:
            reason = "failed" if self._ended else "is recorded only when its block ends"
            raise InvalidInputError(
                f"The run of {self.step!r} {reason}, so it has no Refs to give."
            )
        return self._recorded

    def _require_open(self) -> None:
        if self._ended:
            raise InvalidInputError(
                f"The run of {self.step!r} has ended. Load, save and log inside its block."
            )

    def _snapshot(self, field: str, values: Mapping[str, Any]) -> dict[str, Any]:
        plain, targets = snapshot(field, values, self._store.layout.digest_length)
        self._protect(targets)
        return plain

    def _acquire(self, name: str, artifact: Name | os.PathLike[str]) -> Ref:
        self._require_open()
        check_name("An input's name", name)
        if isinstance(artifact, os.PathLike):
            with self._store.writing():
                return self._keep(self._dump(Path(artifact), None))
        try:
            return self._keep(artifact)
        except UnknownNameError as error:
            if not _names_a_path(artifact):
                raise
            raise UnknownNameError(
                f"{error} To use the local path, `casm put` it first, or in Python pass a Path."
            ) from None

    def _dump(self, value: Any, serializer: Serializer | None) -> Name:
        from cas_manifest.serializers import serializer_for

        if serializer is None:
            if isinstance(value, Ref | HashAddress):
                return value
            if isinstance(value, Registerable):
                return value.self_dump(self._fs)
            if _names_a_path(value):
                warnings.warn(  # The log would show nothing unless the user had set it up.
                    f"Saved the text {value!r}, not the file or folder of that name. Pass a Path "
                    "to store that, or the serializer Json if the text is meant.",
                    stacklevel=3,
                )
        return (serializer or serializer_for(value)).dump(value, self._fs)

    def _keep(self, artifact: Name) -> Ref:
        object_id = resolve(self._store, artifact).id
        self._protect({object_id})
        return artifact if isinstance(artifact, BlobRef) else Ref(object_id)

    def _protect(self, ids: set[str]) -> None:
        if ids:
            # In the other order, a thread waiting for gc would block one that gc is waiting for.
            with self._store.writing(), self._lock:
                self._hold.add(ids)

    def _note(self, role: str, refs: dict[str, Ref], name: str, ref: Ref) -> None:
        self._require_open()
        if refs.setdefault(name, ref).hash_str != ref.hash_str:
            raise InvalidInputError(
                f"The run of {self.step!r} already has another {role} named {name!r}. "
                "Give each its own name."
            )

    def _record(self, **context: Any) -> None:
        manifest = Run(
            step=self.step,
            params=self._params,
            metrics=self._metrics,
            inputs=self._inputs,
            **context,
        )
        with self._store.writing():
            run = Ref(manifest.self_dump(self._fs))
            outputs = {
                name: Ref(Output(value=value, run=run, name=name).self_dump(self._fs))
                for name, value in self._values.items()
            }
            self._recorded = run, outputs
            for tag, name in self._tags.items():
                Tags(self._store)[tag] = run if name is None else outputs[name]


@contextmanager
def record_run(
    fs: HashFS, step: str, params: Mapping[str, Any] | None = None, *, external: bool = False
) -> Iterator[Recorder]:
    """Record the block as one run of `step`. A block that raises records nothing.

    `external` says that another program does the work, so this one's script and packages say
    nothing about it.
    """
    store = as_store(fs)
    check_name("A step's name", step)
    check_writable(store)
    try:
        check_taggable(store)
    except AccessDeniedError as error:  # Only warn, because the run may never set a tag.
        warnings.warn(f"The run of {step!r} will not be able to set a tag. {error}", stacklevel=3)
    with ExitStack() as opened, holding(store) as hold:
        run = Recorder(fs, step, {} if params is None else params, hold, opened)
        code = find_code([Path()] if external else code_folders(), store.root)
        started = datetime.now(UTC)
        outer = _current.get()
        _current.set(run)
        try:
            yield run
        finally:
            run._ended = True
            _current.set(outer)  # `reset` would fail if a notebook ended the run in another task.
        times = Times(started=started, finished=datetime.now(UTC))
        environment = find_environment(with_packages=not external)
        run._record(code=code, environment=environment, times=times)


def current_run() -> Recorder:
    """The innermost open run, through which a `@step` function logs its metrics."""
    run = _current.get()
    if run is None:
        raise InvalidInputError("No run is open here. Call this inside a step or record_run.")
    return run


def _names_a_path(value: object) -> bool:
    return isinstance(value, str) and os.path.exists(value)


def check_serializer(serializer: object) -> None:
    is_one = isinstance(serializer, type) and issubclass(serializer, Serializable)
    if not (is_one or serializer is None):
        raise InvalidInputError(
            f"A serializer is a subclass of Serializable, such as Pickled, not {serializer!r:.80}."
        )
