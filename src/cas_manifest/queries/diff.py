"""Comparing two artifacts and their histories. Inputs with the same name are paired up."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from cas_manifest.errors import CasError
from cas_manifest.files.intake.manifests import Levels
from cas_manifest.format.manifest import ABSENT, field_path, parse_manifest, ref_target
from cas_manifest.format.runs import ARGUMENTS_PATH, HOST_PATH, REMOTE_PATH, StoredRun
from cas_manifest.format.shapes import DIRECTORY, HIDDEN, OUTPUT_VALUE, Shape
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.shape_reader import ShapeReader
from cas_manifest.queries.curve_summaries import curves_of, unequal_curves
from cas_manifest.queries.differences import (
    Change,
    Difference,
    DiffReport,
    Topic,
    Unequal,
    find_patches,
    find_renames,
    unequal_fields,
    unequal_files,
)
from cas_manifest.queries.subjects import Subject, identify
from cas_manifest.settings import CLOUDS
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import some_of

_LONGEST_PATH = 200
_OUTPUTS_TO_SEARCH = 20


@public
def diff(
    fs: HashFS, a: Subject, b: Subject, *, progress: ProgressCallback | None = None
) -> DiffReport:
    """Report how two artifacts and their histories differ, from the earliest step to the last.

    Times, hosts and users are ignored. Shared objects are not read, and the only blobs read are
    curves, and source files that differ. `a` or `b` may be a local file or folder, which is
    compared with the other artifact's content.
    """
    store = as_store(fs)
    comparison = _Comparison(store, Meter(progress, "Reading"))
    reader = comparison.reader
    unstored: Levels = []
    sides = [identify(store, side, progress, unstored.extend) for side in (a, b)]
    for stored, data in (item for level in unstored for item in level.items()):
        manifest = parse_manifest(data, store.layout.digest_length)
        reader.known[stored.id] = Node("manifest", DIRECTORY, stored.size, manifest=manifest)
    ids = [side.id for side in sides]
    if any(side.file for side in sides):
        folders = Folders(store)
        ids = [side.id if side.file else folders.top(side.id).target for side in sides]
        change = Difference("data", "", "", "changed", ids[0], ids[1], None, True)
        return DiffReport((change,) if ids[0] != ids[1] else ())
    if unstored:
        ids = [comparison.value_of(side) for side in ids]
    for object_id in ids:
        if comparison.node(object_id).kind == "missing":
            raise reader.error(object_id)
    comparison.compare(_Pair(ids[0], ids[1], "data", "", "", False))
    found = tuple(comparison.found)
    patches, renames = tuple(find_patches(store, found)), tuple(find_renames(found))
    return DiffReport(found, patches, tuple(comparison.unknown), renames)


class _Pair(NamedTuple):
    """Two objects to compare: `a` from the first artifact's lineage, `b` from the second's.

    `late` is true if an earlier step differs too, so a difference here is not the first.
    """

    a: str
    b: str
    kind: Topic
    step: str
    path: str
    late: bool


_Task = Generator[_Pair, bool, bool]
"""A generator that returns whether a pair differs. To recurse, it yields another pair."""


class _Comparison(ShapeReader):
    def __init__(self, store: Store, meter: Meter) -> None:
        super().__init__(store, meter)
        self._store = store
        self.found: list[Difference] = []
        self.unknown: dict[str, None] = {}

    def compare(self, top: _Pair) -> None:
        """Compare two histories, filling `self.found`. No recursion, as they can be very deep."""
        settled: dict[tuple[str, str], bool] = {}
        tasks = [(top, self._compare(top))]
        answer: Any = None
        while tasks:
            pair, task = tasks[-1]
            try:
                inner = task.send(answer)
            except StopIteration as finished:
                answer = settled[pair.a, pair.b] = finished.value
                tasks.pop()
            else:
                answer = settled.get((inner.a, inner.b))
                if answer is None:
                    settled[inner.a, inner.b] = False  # A malformed Output may lead back here.
                    tasks.append((inner, self._compare(inner)))

    def node(self, object_id: str) -> Node:
        node = super().node(object_id)
        if node.kind == "unreadable":
            raise self.reader.errors[object_id]
        return node

    def _value_ref(self, object_id: str) -> Any:
        """Return the Ref to an Output's value, or else a Ref to the object itself."""
        shape, itself = self.shape(object_id), {"hash_str": object_id}
        return shape.value.get(OUTPUT_VALUE, itself) if shape.is_output else itself

    def _compare(self, pair: _Pair) -> _Task:
        if pair.a == pair.b:
            return False
        a, b = self.shape(pair.a), self.shape(pair.b)
        if a.is_run and b.is_run:
            return (yield from self._runs(pair, a.as_run, b.as_run))
        if (a.is_output or b.is_output) and (self.run_of(pair.a) or self.run_of(pair.b)):
            return (yield from self._outputs(pair))
        if a.is_reference and b.is_reference:
            return self._references(pair, a, b)
        if a.is_folder and b.is_folder:
            before = len(self.found)
            for file in unequal_files(pair.a, pair.b, self.shape):
                self._note(pair, file._replace(path=pair.path), file.path)
            if len(self.found) > before:
                return True
        elif a.type is not None and a.type == b.type:
            path = pair.path if len(pair.path) < _LONGEST_PATH else f"...{pair.path[-100:]}"
            fields = unequal_fields(a.value, b.value, path, self.length)
            return (yield from self._parts(pair, [(pair.kind, part) for part in fields]))
        return self._note(pair, Unequal(pair.path, pair.a, pair.b))

    def _references(self, pair: _Pair, a: Shape, b: Shape) -> bool:
        """Record a difference if two inputs kept outside the store differ. Return whether they do.

        Their fingerprints decide. Their locations count only if the fingerprints cannot be
        compared.
        """
        old, new = a.field("fingerprint", str), b.field("fingerprint", str)
        clouds = {CLOUDS.get(side.field("kind", str) or "") for side in (a, b)}
        if None in (old, new) or len(clouds) > 1:
            message = f"Cannot tell whether {pair.path or a.name} differs: no like fingerprints."
            self.unknown[message] = None
            return a.name != b.name and self._note(pair, Unequal(pair.path, a.name, b.name))
        return old != new and self._note(pair, Unequal(pair.path, old, new), _both(a.name, b.name))

    def _parts(self, pair: _Pair, parts: Iterable[tuple[Topic, Unequal]]) -> _Task:
        """Record the differing fields in `parts`, and return whether anything differed.

        Where both sides are Refs to manifests, those manifests are compared instead.
        """
        earlier, own = False, []
        for kind, part in parts:
            a, b = (ref_target(side, self.length) for side in (part.a, part.b))
            if a and b and "blob_size" not in part.a | part.b:
                earlier |= yield pair._replace(a=a, b=b, kind=kind, path=part.path)
            else:
                own.append((kind, part))
        for kind, part in own:
            self._note(pair._replace(kind=kind, late=pair.late or earlier), part)
        return earlier or bool(own)

    def _runs(self, pair: _Pair, a: StoredRun, b: StoredRun) -> _Task:
        pair = pair._replace(step=_both(a.step, b.step))

        def unequal(kind: Topic, topic: str = "") -> list[tuple[Topic, Unequal]]:
            in_a, in_b = a.fields_about(topic or kind), b.fields_about(topic or kind)
            return [
                (kind, part)
                for field in in_a
                for part in unequal_fields(in_a[field], in_b[field], field, self.length)
            ]

        causes = unequal("data") + unequal("step") + unequal("params")
        causes += [(kind, part) for kind, part in unequal("code") if part.path != REMOTE_PATH]
        if a.source(self.length) and b.source(self.length):
            causes += unequal("code", "source")
        self.unknown |= dict.fromkeys(_unknown_code(pair.step, a, b, self.length))
        if all(HIDDEN in str(run.params) for run in (a, b)):
            self.unknown[f"Cannot tell whether the hidden parameters of {pair.step} differ."] = None
        # A package that only one run lists was merely not imported by the other.
        causes += [
            (kind, part)
            for kind, part in unequal("environment")
            if part.path != HOST_PATH and ABSENT not in part and None not in part
        ]
        differs = yield from self._parts(pair, causes)
        later = pair._replace(late=pair.late or differs)
        results = unequal("metrics") + self._curves(pair.step, a, b) + unequal("result")
        return (yield from self._parts(later, results)) or differs

    def _curves(self, step: str, a: StoredRun, b: StoredRun) -> list[tuple[Topic, Unequal]]:
        if a.curves == b.curves:
            return []
        try:
            found = unequal_curves(curves_of(self._store, a), curves_of(self._store, b))
        except CasError as error:
            self.unknown[f"Cannot tell whether the curves of {step} differ. {error}"] = None
            return []
        return [("curves", Unequal(field_path("curves", name), *sides)) for name, *sides in found]

    def _outputs(self, pair: _Pair) -> _Task:
        runs = self.run_of(pair.a), self.run_of(pair.b)
        steps = [self.shape(run).name for run in runs]
        detour = None if steps[0] == steps[1] else self._detour(pair)
        if detour:
            shorter, extra = detour
            earlier = yield shorter
            differs = self._note(pair._replace(kind="step", late=pair.late or earlier), extra)
        elif runs[0] and runs[1]:
            differs = yield pair._replace(a=runs[0], b=runs[1])
        else:
            sides = (step if run else ABSENT for step, run in zip(steps, runs, strict=True))
            differs = self._note(pair._replace(kind="step"), Unequal(pair.path, *sides))
        if pair.a in runs or pair.b in runs:  # a Run has no value
            return differs

        shapes = self.shape(pair.a), self.shape(pair.b)
        path = _both(*(shape.name for shape in shapes if shape.is_output and shape.name))
        step = _both(*filter(None, steps))
        values = unequal_fields(self._value_ref(pair.a), self._value_ref(pair.b), path, self.length)
        if not differs and self._value_ref(pair.a) != self._value_ref(pair.b):
            differs = self._arguments(pair._replace(step=step, kind="params"), runs)
        result = pair._replace(step=step, late=pair.late or differs)
        return (yield from self._parts(result, [("result", part) for part in values])) or differs

    def _arguments(self, pair: _Pair, runs: tuple[str | None, ...]) -> bool:
        """Record a difference if the runs' command-line arguments differ. Return whether they do.

        This is a last resort, because all the steps of one script share its arguments.
        """
        a, b = (self.run(run).arguments for run in runs)
        known = a is not None and b is not None
        return known and a != b and self._note(pair, Unequal(ARGUMENTS_PATH, a, b))

    def _detour(self, pair: _Pair) -> tuple[_Pair, Unequal] | None:
        """Find extra steps that only one of the two histories has, or return None.

        Return (the pair to compare once those steps are skipped, a difference that lists them).
        """
        if found := self._earlier_like(pair.b, pair.a):
            return pair._replace(b=found[0]), Unequal(pair.path, ABSENT, found[1])
        if found := self._earlier_like(pair.a, pair.b):
            return pair._replace(a=found[0]), Unequal(pair.path, found[1], ABSENT)
        return None

    def _earlier_like(self, start: str, other: str) -> tuple[str, str] | None:
        """Search upstream of `start` for `other`, or for an output of the same step as `other`.

        Return the id found and the names of the steps in between, or None.
        """
        wanted = self.shape(self.run_of(other)).name
        queue: deque[tuple[str, tuple[str, ...]]] = deque([(start, ())])
        for _ in range(_OUTPUTS_TO_SEARCH):
            if not queue:
                break
            current, since = queue.popleft()
            run = self.run_of(current)
            step = self.shape(run).name
            if since and (current == other or (run and step == wanted)):
                return current, ", ".join(since)
            inputs = self.run(run).manifest_inputs(self.length)
            queue += ((earlier, (step, *since)) for earlier in inputs)
        return None

    def _note(self, pair: _Pair, part: Unequal, file: str | None = None) -> bool:
        path, a, b = part
        change: Change = "added" if a is ABSENT else "removed" if b is ABSENT else "changed"
        sides = (ref_target(side, self.length) or side for side in (a, b))
        a, b = (None if side is ABSENT else side for side in sides)
        self.found.append(Difference(pair.kind, pair.step, path, change, a, b, file, not pair.late))
        return True


def _both(*names: str) -> str:
    return " / ".join(dict.fromkeys(names))


def _unknown_code(step: str, a: StoredRun, b: StoredRun, digest_length: int) -> Iterator[str]:
    """Yield a message if too little was recorded to tell whether two runs had the same code."""
    lacking = [side for side, run in (("a", a), ("b", b)) if not run.source(digest_length)]
    if a.is_edit and b.is_edit:
        return
    if lacking and not (_is_committed(a) and _is_committed(b)):
        which = "neither run" if len(lacking) > 1 else f"only {'b' if 'a' in lacking else 'a'}"
        yield f"Cannot tell whether the code of {step} differs: {which} recorded its source."
    elif not lacking and (gaps := sorted(a.source_gaps | b.source_gaps)):
        yield f"Cannot tell whether {some_of(gaps)} of {step} differs: the source lacks it."


def _is_committed(run: StoredRun) -> bool:
    return bool(run.commit) and run.dirty is False
