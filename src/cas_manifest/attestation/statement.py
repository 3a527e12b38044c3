"""What a store says about an artifact, as an in-toto statement with SLSA provenance.

Verifying checks the signed lineage against the manifests, and then describes each of its objects
again. So what is said of an object must depend only on its manifest, which never changes.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, cast
from urllib.parse import quote

from packaging.utils import canonicalize_name

from cas_manifest.attestation.claims import ClaimedLineage
from cas_manifest.attestation.envelopes import in_toto
from cas_manifest.attestation.subjects import Subjects
from cas_manifest.errors import IntegrityError
from cas_manifest.files.blobs import Blobs
from cas_manifest.format.hashing import HOW_TO_HEAL
from cas_manifest.format.manifest import as_dict
from cas_manifest.format.runs import StoredRun
from cas_manifest.graph.names import resolve
from cas_manifest.graph.walker import trace
from cas_manifest.operations.verify import verify
from cas_manifest.queries.upstream import Ancestor, Role, find_upstream, publishable
from cas_manifest.ref import Ref
from cas_manifest.store.store import Store
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import finite

SLSA = "https://slsa.dev/provenance/v1"
BUILD_TYPE = "urn:cas-manifest:lineage:v1"
ARTIFACT, NOTES, UNCHECKED, GAPS = "casm_artifact", "casm_notes", "casm_unchecked", "casm_gaps"
"""Our own fields in the predicate. SLSA asks that their names start with a vendor's."""

Json = dict[str, Any]


class Evidence:
    """An artifact whose whole closure has been rehashed. `path` may name a part of it."""

    def __init__(
        self, store: Store, top: str, path: str, progress: ProgressCallback | None
    ) -> None:
        self._store, self._algorithm = store, store.layout.algorithm
        closure = trace(store, [Ref(top)], progress)
        closure.require_readable()
        self.nodes = closure.nodes
        report = verify(store, Ref(top), progress=progress)
        if damaged := min(report.missing | report.reasons.keys(), default=None):
            cause = report.reasons.get(damaged, f"Object {damaged} is missing. {HOW_TO_HEAL}")
            raise IntegrityError(f"{cause} It is reached by: {closure.describe_path(damaged)}.")
        self.checked = report.checked
        absent = {"omitted": report.omitted, "evicted": report.evicted, "erased": report.erased}
        self.unchecked = {oid: why for why, ids in absent.items() for oid in sorted(ids)}
        found = resolve(store, f"{top}:{path}" if path else Ref(top))
        self._upstream = find_upstream(store, found, progress=progress)
        self._root = self._upstream.roots[0]
        self.subjects = Subjects(Blobs(store, cached=False), closure)
        self.subjects.collect(found, {source.id for source in self._root.sources})
        self.files = self.subjects.sha256s()

    def statement(self, claimed: ClaimedLineage | None = None) -> Json:
        """Describe the artifact with its lineage, or with a `claimed` one that has no faults."""
        root, shape = self._root, self._upstream.shape
        ancestors = self._upstream.ancestors if claimed is None else self._as_claimed(claimed)
        run_id = shape(root.id).run(self._store.layout.digest_length)
        run = shape(run_id or "").as_run
        times = {"startedOn": _in_utc(run.started), "finishedOn": _in_utc(run.finished)}
        # Many runs share their commit and packages, and each is listed once.
        dependencies = {repr(found): found for found in self._dependencies(ancestors)}
        predicate = {
            "buildDefinition": {
                "buildType": BUILD_TYPE,
                "externalParameters": _parameters(run),
                "resolvedDependencies": list(dependencies.values()),
            },
            "runDetails": {
                "builder": {"id": "urn:cas-manifest"},
                "metadata": _given(invocationId=run_id, **times),
            },
            ARTIFACT: {"id": root.id, "path": root.part, "algorithm": self._algorithm}
            | _given(symlinks=self.subjects.symlinks),
            NOTES: list(self._notes()),
            UNCHECKED: self.unchecked,
            GAPS: list(dict.fromkeys(self._gaps())),
        }
        return cast(Json, finite(in_toto(self.files, SLSA, predicate)))

    def _as_claimed(self, claimed: ClaimedLineage) -> list[Ancestor]:
        found = {place: self._upstream.ancestor(*place) for place in claimed.roles}
        return [
            replace(
                found[place],
                role=cast(Role, role),
                sources=[found[at] for at in claimed.sources[place]],
            )
            for place, role in claimed.roles.items()
        ]

    def _dependencies(self, ancestors: Iterable[Ancestor]) -> Iterator[Json]:
        for ancestor in ancestors:
            if ancestor.role == "run":
                yield from self._run_and_code(ancestor)
            elif ancestor is not self._root:
                yield self._data(ancestor)

    def _data(self, ancestor: Ancestor) -> Json:
        """Describe an input. Its digest is that of its innermost id: for a file, of its bytes."""
        shape = self._upstream.shape(ancestor.id)
        role = ancestor.role
        if role == "unknown":  # Its bytes were erased here, and another store may still have them.
            is_made = shape.is_output and any(source.sources for source in ancestor.sources)
            role = "made" if is_made else "original"
        facts = _given(role=role, type=shape.type, madeFrom=_sources(ancestor))
        digest: Json | None = {self._algorithm: ancestor.ids[-1]}
        if shape.is_reference:
            facts["fingerprint"] = shape.field("fingerprint", str) or shape.field("read", str)
            if shape.field("kind", str) != "file" or len(ancestor.ids) == 1:
                digest = None
        name = publishable(shape.name)
        return _given(uri=_uri(ancestor), name=name, digest=digest, annotations=facts)

    def _run_and_code(self, ancestor: Ancestor) -> Iterator[Json]:
        shape = self._upstream.shape(ancestor.id)
        run = shape.as_run
        source = run.source(self._store.layout.digest_length)
        facts = _given(role="run", madeFrom=_sources(ancestor), source=source, commit=run.commit)
        yield self._object(ancestor.id, facts | _parameters(run))
        if source:
            yield self._object(source, {"role": "source"})
        if run.commit:
            remote = as_dict(run.fields.get("code")).get("remote")
            facts = _given(role="commit", remote=remote, dirty=run.dirty)
            yield {"digest": {"gitCommit": run.commit}, "annotations": facts}
        for name, version in run.packages.items():
            package = quote(canonicalize_name(name))
            yield {"uri": f"pkg:pypi/{package}@{quote(str(version))}"}

    def _object(self, object_id: str, facts: Json) -> Json:
        digest = {self._algorithm: object_id}
        return {"uri": f"casm://{object_id}", "digest": digest, "annotations": facts}

    def _notes(self) -> Iterator[Json]:
        """Yield the keys and values in force. Messages are for colleagues, and are left out."""
        found = reversed(self._upstream.notes().items())  # The nearest owner of a note wins.
        notes = {note: owner for owner, said in found for note in said if note.key}
        for note in sorted(notes, key=lambda note: (note.subject, note.key)):
            said = {"key": note.key, "value": note.value, "by": note.by}
            yield {
                "uri": _uri(notes[note]),
                "id": note.subject,
                **said,
                "time": note.time.isoformat(),
            }

    def _gaps(self) -> Iterator[str]:
        """Yield a sentence for each thing that the record does not know."""
        for ancestor in self._upstream.ancestors:
            shape = self._upstream.shape(ancestor.id)
            run, gaps = shape.as_run, list(ancestor.gaps)
            if shape.is_failed_run:
                gaps.append("It failed, so what it made may be unfinished.")
            if shape.is_reference:
                gaps.append("It lies outside the store, and was not read again.")
            elif ancestor is self._root and not ancestor.sources:
                gaps.append("No run that made it is on record.")
            elif shape.is_run and not run.source(self._store.layout.digest_length):
                gaps.append("Its source was not saved.")
            elif run.source_gaps:
                gaps.append(f"Its saved source lacks {', '.join(run.source_gaps)}.")
            yield from (f"{publishable(shape.name) or ancestor.id}: {gap}" for gap in gaps)


def _parameters(run: StoredRun) -> Json:
    program = ["-m", run.module] if run.module else [run.script] if run.script else []
    script = program and ["python", *program, *(run.arguments or ())]
    return _given(step=run.step, parameters=run.params, command=run.command or script)


def _uri(ancestor: Ancestor) -> str:
    part = quote(ancestor.part, errors="surrogatepass")
    return f"casm://{ancestor.id}:{part}" if part else f"casm://{ancestor.id}"


def _sources(ancestor: Ancestor) -> list[str]:
    return list(map(_uri, ancestor.sources))


def _in_utc(time: str | None) -> str | None:
    with suppress(ValueError, OverflowError):
        if time and (moment := datetime.fromisoformat(time)).tzinfo:
            return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")
    return None


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
