"""The release gate: whether all that an artifact was made from has the required notes."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.layout import short
from cas_manifest.graph.names import Names
from cas_manifest.queries.upstream import Ancestor, Role, Upstream, find_upstream
from cas_manifest.store.notes import Note
from cas_manifest.store.opening import as_store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import Report, TextTable, some_of

Problem = Literal["disallowed", "lacking", "incomplete", "unreadable"]
_STAGES_TO_SHOW = 20


@public
class Stage(NamedTuple):
    """A run or an artifact on a path through a lineage. `part` is a path inside the artifact."""

    id: str
    part: str
    role: Role
    label: str


@public
class Violation(NamedTuple):
    """One reason why the gate fails. `path` leads from the artifact to the one at fault."""

    key: str
    problem: Problem
    reason: str
    path: list[Stage]

    @property
    def route(self) -> str:
        labels = [stage.label for stage in self.path]
        if (more := len(labels) - _STAGES_TO_SHOW) > 1:
            labels[_STAGES_TO_SHOW // 2 : -_STAGES_TO_SHOW // 2] = [f"({more:,} more)"]
        return " <- ".join(labels)


@public
@dataclass
class GateReport(Report):
    """The answer of `check_lineage`. It is true only if the gate passes."""

    ok: bool
    require: dict[str, list[str]]
    original_inputs: int
    violations: list[Violation]
    unwatched_runs: int
    """How many runs have no record of the files that they read, beyond their declared inputs."""

    def __bool__(self) -> bool:
        return self.ok

    def table(self) -> TextTable:
        return ("path", "problem"), [(found.route, found.reason) for found in self.violations]


@public
def check_lineage(
    fs: HashFS,
    *names: Names,
    require: Mapping[str, str | Iterable[str]],
    progress: ProgressCallback | None = None,
) -> GateReport:
    """Check that each original input of `names` has, for each key, one of the allowed values.

    Another value anywhere in the lineage fails too, and so does whatever leaves the inputs in
    doubt: damage, a run whose record is incomplete, or an artifact that no recorded run made.
    """
    allowed = _checked(require)
    upstream = find_upstream(as_store(fs), *names, progress=progress)
    notes = upstream.notes()
    violations = [
        Violation(key, problem, reason, list(map(_stage, ancestor.path)))
        for key, values in allowed.items()
        for ancestor, problem, reason in _Requirement(upstream, notes, key, values).problems()
    ]
    untraced = (run for run in upstream.with_role("run") if not run.is_traced)
    unwatched = sum(not upstream.shape(run.id).as_run.is_edit for run in untraced)
    originals = len(upstream.with_role("original"))
    return GateReport(not violations, allowed, originals, violations, unwatched)


def _stage(ancestor: Ancestor) -> Stage:
    return Stage(ancestor.id, ancestor.part, ancestor.role, ancestor.label)


def _checked(require: object) -> dict[str, list[str]]:
    if not (isinstance(require, Mapping) and require):
        raise InvalidInputError("Require at least one key, as in {'license': ['MIT']}.")
    allowed = {}
    for key, given in require.items():
        is_one = isinstance(given, str) or not isinstance(given, Iterable)
        values = [given] if is_one else list(given)
        if not (values and all(isinstance(text, str) and text for text in (key, *values))):
            raise InvalidInputError(
                f"Cannot require {key!r:.120} to be {given!r:.120}. "
                "Give a key and at least one value, all of them text and none empty."
            )
        allowed[key] = values
    return allowed


class _Requirement:
    """Judges a lineage by one key."""

    def __init__(
        self,
        upstream: Upstream,
        notes: Mapping[Ancestor, list[Note]],
        key: str,
        allowed: Collection[str],
    ) -> None:
        self._upstream, self._key, self._allowed = upstream, key, allowed
        self._notes = {
            ancestor: [note for note in notes.get(ancestor, ()) if note.key == key]
            for ancestor in upstream.ancestors
        }

    def problems(self) -> Iterator[tuple[Ancestor, Problem, str]]:
        key, uncovered = self._key, self._uncovered()
        pair = shlex.quote(f"{key}=VALUE")
        for ancestor in self._upstream.ancestors:
            notes, gaps = self._notes[ancestor], " ".join(ancestor.gaps)
            if refused := [note for note in notes if note.value not in self._allowed]:
                texts = [ancestor.quote(note) for note in refused]
                yield ancestor, "disallowed", f"It has {some_of(texts)}, which is not allowed."
            elif ancestor.role == "unknown":
                yield ancestor, "unreadable", f"Its lineage cannot be read. {gaps}"
            elif ancestor.parent is None and ancestor.role == "original":
                # Its own licence says nothing of what it was made from.
                if not ancestor.sources:
                    reason = (
                        "No recorded run made it, so its inputs are unknown. Name a run's output. "
                        "For a download, fetch it with `casm run`, and put the note on that run."
                    )
                    yield ancestor, "incomplete", reason
            elif ancestor in uncovered and not self._is_vouched_for(ancestor):
                if ancestor.role == "original":
                    name = shlex.quote(f"{short(ancestor.id)}:{ancestor.part}".removesuffix(":"))
                    advice = f"Add one: casm note {name} {pair}"
                    yield ancestor, "lacking", f"It has no note {key!r}. {advice}"
                elif gaps:
                    advice = f"Vouch for what it read: casm note {short(ancestor.id)} {pair}"
                    yield ancestor, "incomplete", f"Its record is incomplete. {gaps} {advice}"

    def _is_vouched_for(self, ancestor: Ancestor) -> bool:
        """Whether an allowed value is on the whole of it, or on the run that fetched it."""
        runs = [ancestor.run] if ancestor.run and ancestor.role == "original" else []
        return any(
            note.value in self._allowed and note.subject in holder.ids
            for holder in (ancestor, *runs)
            for note in self._notes[holder]
        )

    def _uncovered(self) -> set[Ancestor]:
        """Return the ancestors that need a note of their own.

        The note of a dataset covers the data that it wraps, and the run that fetched it. It covers
        nothing that has recorded inputs, and nothing that a run also read directly.
        """
        upstream = self._upstream
        pending = upstream.roots + upstream.with_role("made", "unknown")
        pending += [run for run in upstream.with_role("run") if run.sources]
        uncovered = set(pending)
        while pending:
            ancestor = pending.pop()
            sources = ancestor.sources
            if ancestor.parent and ancestor.role in ("original", "collection"):
                wrapped = [source for source in sources if source is not ancestor.run]
                sources = [] if self._is_vouched_for(ancestor) else wrapped
            pending += [source for source in sources if source not in uncovered]
            uncovered.update(sources)
        return uncovered
