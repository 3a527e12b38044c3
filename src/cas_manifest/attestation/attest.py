"""Signing a statement about an artifact, and checking one against a store."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cas_manifest.attestation.claims import ClaimedLineage
from cas_manifest.attestation.envelopes import as_bundle, model_statement, seal, unseal
from cas_manifest.attestation.statement import (
    ARTIFACT,
    BUILD_TYPE,
    GAPS,
    NOTES,
    UNCHECKED,
    Evidence,
    Json,
)
from cas_manifest.errors import AttestationError, InvalidInputError
from cas_manifest.files.destination import deliver
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import as_dict, as_list
from cas_manifest.graph.names import Name, resolve
from cas_manifest.queries.upstream import publishable
from cas_manifest.store.notes import in_force, read_notes
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.local_paths import local_path
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.streams import FilePath
from cas_manifest.support.text import Report, TextTable, counted, some_of

if TYPE_CHECKING:
    from cas_manifest.attestation.keys import Password

_DEPENDENCIES = "resolvedDependencies"


@public
@dataclass(frozen=True)
class Attestation(Report):
    """What was signed or verified."""

    id: str
    files: Mapping[str, str]
    """The sha256 of each of the artifact's files."""
    largest: int
    """The size of the largest of them."""
    checked: int
    """How many objects of its closure were rehashed."""
    unchecked: Mapping[str, str]
    """The other blobs of its closure, each with `omitted`, `evicted` or `erased`."""
    gaps: tuple[str, ...]
    """Sentences on what the record does not know."""
    later_notes: tuple[str, ...]
    """Notes of new keys that were added after signing."""
    statement: Mapping[str, Any] = field(repr=False)

    def table(self) -> TextTable:
        counts = {"files": self.files, "unchecked": self.unchecked, "gaps": self.gaps}
        rows = [(name, len(items)) for name, items in counts.items()]
        return (), [("artifact", self.id), ("checked", self.checked), *rows]


@public
def attest(
    fs: HashFS,
    name: Name,
    key: FilePath,
    output: FilePath,
    *,
    password: "Password" = None,
    model_signing: bool = False,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> Attestation:
    """Rehash an artifact's closure, and write a statement of its provenance, signed with `key`.

    With `model_signing`, write OpenSSF's model signature, which covers only the files.
    A function as `password` is called only if the key needs one.
    """
    from cas_manifest.attestation.keys import read_private_key

    store, path = as_store(fs), Path(local_path(output, file=True))
    top, part = _artifact(store, name)
    signer = read_private_key(key, password)
    if path.exists() and path.samefile(signer.public.path):
        raise InvalidInputError(f"{path} is the key itself. Name another file to write.")
    scheme = signer.public.curve_scheme if model_signing else signer.public.scheme
    made: list[Attestation] = []

    def write(staged: str) -> None:
        evidence = Evidence(store, top, part, progress)
        statement = _of_files(evidence, top) if model_signing else evidence.statement()
        envelope = seal(statement, signer, scheme)
        document = as_bundle(envelope, signer.public) if model_signing else envelope
        Path(staged).write_text(json.dumps(document) + "\n")
        made.append(_report(top, evidence, statement))

    deliver(store, path, write, is_folder=False, force=force)
    return made[0]


@public
def verify_attestation(
    fs: HashFS,
    file: FilePath,
    key: FilePath,
    name: Name | None = None,
    *,
    progress: ProgressCallback | None = None,
) -> Attestation:
    """Check that the public `key` signed `file`, and that the store still says the same.

    The whole closure is rehashed, and only what the signer lacked too may be absent. With `name`,
    the statement must be about that artifact. Any failure raises.
    """
    from cas_manifest.attestation.keys import read_public_key

    store, signed = as_store(fs), as_dict(unseal(file, read_public_key(key)))
    said = as_dict(signed.get("predicate"))
    artifact = as_dict(said.get(ARTIFACT))
    top, part, algorithm = (str(artifact.get(word)) for word in ("id", "path", "algorithm"))
    if as_dict(said.get("buildDefinition")).get("buildType") != BUILD_TYPE:
        raise AttestationError(
            "The signature is valid, but the statement is not of a kind that this release writes."
        )
    if algorithm != store.layout.algorithm:
        raise AttestationError(
            f"The statement names objects by {algorithm}, and {store.location} by "
            f"{store.layout.algorithm}."
        )
    if name is not None and (named := _artifact(store, name)) != (top, part):
        raise AttestationError(
            f"The statement is about {_spelled(top, part)}, but {name} is {_spelled(*named)}."
        )
    evidence = Evidence(store, top, part, progress)
    claimed = ClaimedLineage(_dependencies(signed), evidence.nodes)
    if faults := list(claimed.faults(top)):
        raise AttestationError(
            f"The statement and the store differ in {_DEPENDENCIES}: {some_of(faults)}."
        )
    stored = evidence.statement(claimed)
    if differing := _differences(signed, stored):
        raise AttestationError(f"The statement and the store differ in {some_of(differing)}.")
    later = _later_notes(store, said, stored["predicate"])
    if absent := sorted(evidence.unchecked.keys() - as_dict(said.get(UNCHECKED))):
        blobs = [f"{short(blob)} ({evidence.unchecked[blob]})" for blob in absent]
        raise AttestationError(
            f"Cannot check {counted(len(absent), 'blob')} that the signer had: {some_of(blobs)}. "
            "All else agrees. Verify against a store that has the whole closure."
        )
    return _report(top, evidence, signed, later)


def _artifact(store: Store, name: Name) -> tuple[str, str]:
    """Return the id of the whole artifact, which has the provenance, and any path in it."""
    found = resolve(store, name)
    return (found.within or found).id, found.path


def _spelled(top: str, part: str) -> str:
    return f"{short(top)}:{part}" if part else short(top)


def _of_files(evidence: Evidence, name: str) -> Json:
    subjects, files = evidence.subjects, evidence.files
    if subjects.kind == "manifest":
        raise InvalidInputError("model-signing takes a file or folder that `casm get` can write.")
    if links := sorted(subjects.symlinks):
        raise InvalidInputError(f"model-signing cannot cover symlinks, such as {some_of(links)}.")
    if subjects.kind == "file":  # model-signing names a lone file by its path from itself.
        files = {".": next(iter(files.values()))}
    return model_statement(name, files)


def _dependencies(statement: Json) -> list[Json]:
    listed = as_list(statement["predicate"]["buildDefinition"].get(_DEPENDENCIES))
    return list(map(as_dict, listed))


def _differences(signed: Json, stored: Json) -> list[str]:
    """Return the fields in which two statements differ, of those that only objects decide."""

    def fields(statement: Json) -> Json:
        predicate = statement["predicate"]
        inner = predicate["buildDefinition"]
        changing = dict.fromkeys(("predicate", "buildDefinition", NOTES, UNCHECKED, GAPS))
        # A statement may give a Reference's whole path, or only its last name.
        listed = [
            item | {"name": publishable(str(item.get("name")))} for item in _dependencies(statement)
        ]
        return {**inner, **predicate, **statement, **changing, _DEPENDENCIES: listed}

    ours, theirs = fields(stored), fields(signed)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _later_notes(store: Store, signed: Json, stored: Json) -> tuple[str, ...]:
    """Return the notes of keys that are new since signing. Raise if a signed value has changed."""
    now = {(note["id"], note["key"]): note["value"] for note in stored[NOTES]}
    changed, claims = [], list(map(as_dict, as_list(signed.get(NOTES))))
    said = read_notes(store, {str(note.get("id")) for note in claims})
    values = {
        (note.subject, note.key): note.value for notes in said.values() for note in in_force(notes)
    }
    for claim in claims:
        subject, key = str(claim.get("id")), str(claim.get("key"))
        now.pop((subject, key), None)
        if (value := values.get((subject, key))) != claim.get("value"):
            state = "absent" if value is None else f"now {value!r}"
            changed.append(f"{key}={claim.get('value')} of {short(subject)} is {state}")
    if changed:
        raise AttestationError(f"Signed notes no longer hold in this store: {some_of(changed)}.")
    return tuple(f"{short(subject)} {key}={value}" for (subject, key), value in now.items())


def _report(
    top: str, evidence: Evidence, statement: Json, later: tuple[str, ...] = ()
) -> Attestation:
    largest = max(file.size for file in evidence.subjects.files.values())
    gaps = tuple(statement["predicate"].get(GAPS, ()))
    return Attestation(
        top, evidence.files, largest, evidence.checked, evidence.unchecked, gaps, later, statement
    )
