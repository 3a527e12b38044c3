"""Finding what is out of date, by comparing stored Runs with today's tags, files and code."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cas_manifest.errors import InvalidInputError, MissingObjectError, UnknownNameError
from cas_manifest.format.manifest import ref_target
from cas_manifest.format.runs import StoredRun
from cas_manifest.graph.closure import dependencies_first
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Names, Resolved, resolve_wholes
from cas_manifest.graph.shape_reader import ShapeReader
from cas_manifest.queries.checkout import Checkout
from cas_manifest.queries.dependencies import Dependency, Finding, Kind
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import readable_tags
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import Report, TextTable

State = Literal["current", "outdated", "unknown"]


@public
class Standing(NamedTuple):
    """One row of `status`: whether an artifact is up to date.

    If it is not, `step` names the earliest step at fault, and `cause` says why.
    """

    name: str
    id: str
    state: State
    step: str = ""
    cause: str = ""
    upstream: bool = False
    """Whether `step` comes before the step that made the artifact."""


@public
@dataclass(frozen=True)
class StatusReport(Report):
    artifacts: tuple[Standing, ...]

    @property
    def outdated(self) -> list[Standing]:
        return [artifact for artifact in self.artifacts if artifact.state == "outdated"]

    def table(self) -> TextTable:
        words = {"current": "up to date", "outdated": "out of date", "unknown": "unknown"}
        return ("name", "state", "step", "cause"), [
            (name, words[state], f"{step} (upstream)" if upstream else step, cause)
            for name, _, state, step, cause, upstream in self.artifacts
        ]


@public
def status(fs: HashFS, *names: Names, progress: ProgressCallback | None = None) -> StatusReport:
    """Tell whether these artifacts are up to date. With no names, check every tag.

    Code and data are compared with the project that holds the working folder. Nothing is run.
    """
    store = as_store(fs)
    roots = resolve_wholes(store, names)
    tags = None if names else readable_tags(store, locks=False)
    roots += (Resolved(target, name) for name, target in (tags or {}).items())
    return status_of(store, roots, progress, tags)


def status_of(
    store: Store,
    roots: list[Resolved],
    progress: ProgressCallback | None,
    tags: dict[str, str] | None = None,
    *,
    offline: bool = False,
) -> StatusReport:
    """Like `status`, for resolved names. Pass all the store's `tags` if they are already loaded.

    With `offline`, a step that read a bucket outside the store is in the state "unknown".
    """
    history = History(store, progress, tags, offline)
    found: dict[str, tuple[str, Finding] | None] = {}
    for root in roots:
        if root.tag is None and history.node(root.id).kind == "missing":
            raise store.objects.absences.error(root.id)
    for at in dependencies_first([root.id for root in roots], history.upstream):
        earlier = [found.get(other) for other in history.upstream(at)]
        causes = [*filter(None, earlier), *((at, finding) for finding in history.findings(at))]
        certain = (cause for cause in causes if cause[1].certain)
        found[at] = next(certain, causes[0] if causes else None)

    def standing(root: Resolved) -> Standing:
        if (cause := found[root.id]) is None:
            return Standing(root.tag or root.id, root.id, "current")
        at, (certain, text) = cause
        state: State = "outdated" if certain else "unknown"
        own = at in (root.id, history.run_of(root.id))
        return Standing(root.tag or root.id, root.id, state, history.shape(at).name, text, not own)

    return StatusReport(tuple(map(standing, roots)))


class Input(NamedTuple):
    """One input of a Run. `then` is the id that the Run used.

    `now` is the id that its tag points at today: None if the tag is gone, or `then` if it had none.
    """

    name: str
    then: str
    now: str | None
    tag: str | None
    path: str
    """The part of the artifact that the step used."""


class History(ShapeReader):
    """Reads the Runs that made artifacts, and finds the reasons why they are out of date."""

    def __init__(
        self,
        store: Store,
        progress: ProgressCallback | None = None,
        tags: dict[str, str] | None = None,
        offline: bool = False,
    ) -> None:
        """Pass the store's `tags` as {name: id} if they are already loaded, to save lookups."""
        super().__init__(store, Meter(progress, "Reading"))
        self._folders = Folders(store)
        self._tags = tags
        self.checkout = Checkout(self, progress, offline)

    def tag(self, name: str) -> str | None:
        if self._tags is None or name.startswith("git:"):
            return self.checkout.fingerprint(Dependency(Kind.TAG, name))
        return self._tags.get(name)

    def same_value(self, a: str, b: str, path: str) -> bool:
        """Whether two artifacts have equal content at `path`, even if different Runs made them."""
        if a == b:
            return True
        if path:
            with suppress(UnknownNameError, InvalidInputError, MissingObjectError):
                in_a, in_b = (self._folders.at(self._folders.top(side), path) for side in (a, b))
                return in_a == in_b
        return self.value_of(a) == self.value_of(b)

    def inputs(self, run: StoredRun) -> Iterator[Input]:
        for name, ref in run.inputs.items():
            tag, then = run.tag_of_input(name), ref_target(ref, self.length)
            # Skip a tag that the run moves itself: that of its checkpoint, or of data it extends.
            is_its_own = name in run.resumed_from or tag in run.given_tags
            if then and not is_its_own and (tag or "blob_size" not in ref):
                now = self.tag(tag) if tag else then
                yield Input(name, then, now, tag, run.part_of_input(name))

    def upstream(self, object_id: str) -> list[str]:
        """Return the ids that this object depends on. If one is out of date, so is this object."""
        shape = self.shape(object_id)
        if shape.is_run:
            inputs = self.inputs(shape.as_run)
            return [
                now for _, then, now, _, path in inputs if now and self.same_value(then, now, path)
            ]
        if shape.is_output:
            return list(filter(None, [shape.run(self.length)]))
        return [] if shape.is_data else list(self.node(object_id).refs)

    def findings(self, object_id: str) -> Iterator[Finding]:
        """Yield the reasons why this object itself is out of date, ignoring earlier steps."""
        node, run = self.node(object_id), self.run(object_id)
        if node.kind in ("missing", "unreadable"):
            yield Finding(False, f"the object {object_id} is {node.kind}")
        if not self.shape(object_id).is_run:
            return
        if self.shape(object_id).is_failed_run:
            yield Finding(False, "it failed")
        if run.imported_from:
            yield Finding(False, f"it was imported from {run.imported_from}, without its source")
        if run.lacks_input_tags:
            yield Finding(False, "the tags of its inputs were not recorded")
        for name, then, now, tag_name, path in self.inputs(run):
            tag = Dependency(Kind.TAG, str(tag_name))
            if now is None:
                yield Finding(False, f"{tag} has gone")
            elif not self.same_value(then, now, path):
                yield Finding(True, tag.change)
            else:
                yield from self.checkout.input_findings(run, name, then)
        yield from self.checkout.findings(run)
