"""Finding a step's cached result through hints: small entries that map a cache key to Runs."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import ValidationError

from cas_manifest.errors import AccessDeniedError, IntegrityError, InvalidInputError, NotFoundError
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import OUTPUT, RUN, content_of, shape_of
from cas_manifest.graph.names import resolve
from cas_manifest.graph.reader import Reader, read_node
from cas_manifest.models.encoding import encode_fields
from cas_manifest.provenance.draft import Result
from cas_manifest.provenance.manifests import Dependencies, Output, Run
from cas_manifest.provenance.ranks.launcher import RANK
from cas_manifest.provenance.recorder import Recorder
from cas_manifest.provenance.saving import part_of
from cas_manifest.provenance.source.packages import Package
from cas_manifest.provenance.store_reads import changed_read, latest_equal
from cas_manifest.queries.dependencies import (
    Dependency,
    Found,
    Kind,
    Known,
    digest,
    read_labels,
    write_labels,
)
from cas_manifest.ref import Ref, asked_as, ref_of_tag
from cas_manifest.store.hints import Hint, add_hint, read_hints
from cas_manifest.store.store import Store
from cas_manifest.store.transaction import DEFERRED_BYTES
from cas_manifest.support.text import some_of

_UNUSABLE = (ValidationError, InvalidInputError, NotFoundError, IntegrityError, KeyError, TypeError)
_MOST_VALUES = 10_000
_values: WeakKeyDictionary[Store, dict[str, str]] = WeakKeyDictionary()
"""Maps an Output's id to its value's id, to save a request when a later step takes it as input."""


def input_fingerprints(store: Store, inputs: Mapping[str, Ref]) -> Known:
    return {Dependency(Kind.INPUT, name): _value_id(store, ref) for name, ref in inputs.items()}


def _value_id(store: Store, ref: Ref) -> str:
    """Return the id of an input's content, which is the same whichever Run made it."""
    if asked_as(ref)[1]:
        found = resolve(store, part_of(ref))
        return f"{found.id} {found.file}"
    if not (value := _values.get(store, {}).get(ref.hash_str)):
        manifest = read_node(store, ref.hash_str).manifest if type(ref) is Ref else None
        link = content_of(manifest) if shape_of(manifest).is_output else None
        value = link.id if link else ref.hash_str
        _remember_values(store, {ref.hash_str: value})
    return value


def _remember_values(store: Store, values: Mapping[str, str]) -> None:
    known = _values.setdefault(store, {})
    if len(known) > _MOST_VALUES:
        known.clear()
    known.update(values)


def noted(store: Store, result: Result) -> Result:
    """Remember the id of the data behind each Output of `result`, and return `result` unchanged.

    A later step that takes such an Output as an input then need not read it from the store.
    """
    values = {ref.hash_str: result.values[name].hash_str for name, ref in result.outputs.items()}
    _remember_values(store, values)
    return result


def claim(store: Store, hint: Hint, accept: Callable[[Run], bool]) -> Result | None:
    """Return the result that the cache entry `hint` points at, or None if it cannot be used.

    `accept` must approve its Run, and all its data must still be stored. Inside
    `writing_if_allowed`, this also protects the result from gc.
    """
    with suppress(*_UNUSABLE):
        run = _run_of(store, hint)
        if not accept(run):
            return None
        ids, values = {}, {}
        for name, value in dict(hint["values"]).items():
            output = Output(value=value, run=Ref(hint["run"]), name=name)
            ids[name], values[name] = _id_of(store, OUTPUT, encode_fields(output, ())), output.value
        # An Output that is present proves that this Run made this value.
        if not _absent(store, ids.values() or [hint["run"]]) and _are_whole(store, values.values()):
            outputs = {name: Ref(ids[name]) for name in ids}
            return noted(store, Result(hint["run"], run, values, outputs, hint, cached=True))
    return None


def _absent(store: Store, ids: Collection[str]) -> set[str]:
    """Return the ids that the store lacks. Protect the rest from gc, unless it is read-only."""
    try:
        with store.transaction() as tx:
            return tx.missing(ids, allow_omitted=False)
    except AccessDeniedError:
        return set(ids) - store.objects.find(ids).keys()


def _run_of(store: Store, hint: Hint) -> Run:
    """Return the Run that a cache entry points at.

    The entry may carry a copy of the Run, which saves a request if it hashes to the Run's id.
    """
    fields = hint.get("fields")
    if not fields or _id_of(store, RUN, fields) != hint["run"]:
        fields = shape_of(read_node(store, hint["run"]).manifest).value
    return Run.model_validate(fields)


def _id_of(store: Store, title: str, fields: dict[str, Any]) -> str:
    return store.layout.id_of(encode_manifest(title, fields))


def _are_whole(store: Store, values: Collection[Ref]) -> bool:
    """Whether the store has every object that `values` reach. A partial copy may lack some."""
    reader, blobs = Reader(store, keep_manifests=True), {value.hash_str for value in values}
    level = {value.hash_str for value in values if type(value) is Ref}
    seen, small = set(level), set[str]()
    while level:
        nodes = reader.read(level).values()
        if any(node.size is None for node in nodes):
            return False
        blobs.update(blob for node in nodes for blob in node.blobs)
        links = filter(None, (content_of(node.manifest) for node in nodes))
        small.update(link.id for link in links if 0 < (link.blob_size or 0) <= DEFERRED_BYTES)
        level = {ref for node in nodes for ref in node.refs} - seen
        seen |= level
    return not store.objects.lacking(blobs - seen, small)


class Lookup:
    """Finds and records a step's cached results under one cache key.

    The key is made from the step's name and `known`, the fingerprints taken before it runs.
    """

    def __init__(
        self, store: Store, step: str, outputs: Iterable[str], known: Known, rank: str = ""
    ) -> None:
        """Give `rank`, this process's id in a distributed job, if results may differ by rank."""
        self._store = store
        self._step = step
        self._outputs = set(outputs)
        self.known = known
        self._key = digest(step, json.dumps(write_labels(known, {})[0]))
        # Ranks that wrote to one entry at the same time would drop each other's results.
        self._own_key = digest(self._key, rank) if rank else self._key
        self._hints: dict[str, list[Hint]] = {}
        self.reason = ""
        """Why `find` had no result, as a message for the user."""

    def find(self, first_change: Callable[[Run, Found], Dependency | None]) -> Result | None:
        """Return a cached result that is still valid, or set `reason` and return None.

        `first_change` takes an earlier Run and its dependencies. It returns one that has changed
        since, or None.
        """
        reasons = []

        def accept(run: Run) -> bool:
            _, found = _dependencies_of(run)
            if changed := first_change(run, found) or changed_read(self._store, run):
                reasons.append(changed.change)
            return not changed

        keys = dict.fromkeys([self._key, self._own_key])
        self._hints = {key: read_hints(self._store, key) for key in keys}
        if os.environ.get("CASM_RERUN", "0") not in ("", "0"):
            self.reason = "CASM_RERUN is set"
            return None
        if result := next(self.results(accept), None):
            return result
        gone = "its earlier result is no longer in the store"
        has_hints = any(self._hints.values())
        self.reason = reasons[0] if reasons else gone if has_hints else self._since_last_time()
        return None

    def results(self, accept: Callable[[Run], bool]) -> Iterator[Result]:
        """Yield the cached results whose Run passes `accept`, newest first. Call `find` first."""

        def fits(run: Run) -> bool:
            return run.step == self._step and _dependencies_of(run)[0] == self.known and accept(run)

        for hint in chain(*self._hints.values()):
            result = claim(self._store, hint, fits)
            if result and result.values.keys() == self._outputs | _found_outputs(result.run):
                yield result

    def _since_last_time(self) -> str:
        """Return a message that says what has changed since the last Run of this step."""
        for hint in read_hints(self._store, f"step {self._step}"):
            with suppress(*_UNUSABLE):
                then, _ = _dependencies_of(_run_of(self._store, hint))
                changed = {key for key in then.keys() & self.known if then[key] != self.known[key]}
                if names := sorted(map(str, changed or then.keys() ^ self.known.keys())):
                    return f"{some_of(names)} {'has' if len(names) == 1 else 'have'} changed"
        return "no earlier result is on record"

    def record(self, found: Found) -> Dependencies:
        """Return the new Run's `cache` field, with all the fingerprints and why the step ran."""
        known, labelled = write_labels(self.known, found)
        return Dependencies(known=known, found=labelled, reason=self.reason)

    def remember(self, run: Recorder, replacing: Result | None, **more: Any) -> None:
        hint = noted(self._store, run.result).hint | more
        key = self._own_key if RANK in _dependencies_of(run.result.run)[1] else self._key
        earlier = [
            old for old in self._hints.get(key, ()) if not replacing or old["run"] != replacing.id
        ]
        with self._store.transaction():
            add_hint(self._store, key, hint, earlier)
            add_hint(self._store, f"step {self._step}", {"run": hint["run"]}, [])


def _found_outputs(run: Run) -> set[str]:
    return {run.observed.output} if run.observed and run.observed.output else set()


def _dependencies_of(run: Run) -> tuple[Known, Found]:
    return read_labels(run.cache.known, run.cache.found) if run.cache else ({}, {})


def packages_of(run: Run) -> list[Package]:
    commits, versions = run.package_commits or {}, run.environment.packages
    return [Package(name, version, commits.get(name)) for name, version in versions.items()]


def has_the_inputs(run: Run, inputs: Mapping[str, Ref]) -> bool:
    """Whether a Run had exactly these inputs, and asked for them by the same tags and paths."""
    return all(
        name in run.inputs
        and run.inputs[name].hash_str == ref.hash_str
        and ((run.input_tags or {}).get(name), (run.input_parts or {}).get(name, ""))
        == asked_as(ref)
        for name, ref in inputs.items()
    )


def reuse(run: Recorder, result: Result) -> None:
    """Copy a cached result's outputs, inputs and metrics into the new `run`.

    The new Run has no Ref to the old one, so gc may still delete the old one.
    """
    for name, value in result.values.items():
        run.save(name, value)
    # These are what the step itself referred to or read as it ran.
    tags, parts = result.run.input_tags or {}, result.run.input_parts or {}
    for name in sorted(result.run.inputs.keys() - run.draft.inputs.keys()):
        ref, tag, part = result.run.inputs[name], tags.get(name), parts.get(name, "")
        run.use(name, ref_of_tag(tag, latest_equal(run.store, ref, tag, part), part))
    run.draft.store_reads = result.run.store_reads
    run.log(result.run.metrics)
    run.draft.curves, run.draft.metrics_file = blobs = result.run.curves, result.run.metrics_file
    run.draft.console = result.run.console
    run.protect({blob.hash_str for blob in (*blobs, result.run.console) if blob})
    run.draft.packages.update(packages_of(result.run))
    run.draft.reused, run.draft.cache = result.run.reused or result.id, result.run.cache
