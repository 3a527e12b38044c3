"""A lineage as a CycloneDX 1.6 bill of materials for a model (an ML-BOM)."""

import json
import uuid
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from packaging.utils import canonicalize_name

from cas_manifest.format.layout import Layout
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import Entry
from cas_manifest.queries.upstream import Ancestor, Upstream, publishable
from cas_manifest.settings import Location
from cas_manifest.store.notes import Note
from cas_manifest.support.text import printable

_ALGORITHMS = {"md5": "MD5", "sha1": "SHA-1", "blake2b": "BLAKE2b-512"}
_ALGORITHMS |= {f"sha{bits}": f"SHA-{bits}" for bits in (256, 384, 512)}
_ALGORITHMS |= {f"sha3_{bits}": f"SHA3-{bits}" for bits in (256, 384, 512)}
_LONGEST_VERSION = 1024
_MOST_ENTRIES = 10_000  # Folders that share subfolders can have countless paths.

Record = dict[str, Any]


def to_cyclonedx(upstream: Upstream, layout: Layout) -> str:
    """Return the bill of materials of the one root of `upstream`."""
    return json.dumps(_Bill(upstream, layout).document(), indent=2, allow_nan=False) + "\n"


class _Bill:
    def __init__(self, upstream: Upstream, layout: Layout) -> None:
        self._upstream, self._layout, self._notes = upstream, layout, upstream.notes()

    def document(self) -> Record:
        model, *others = ancestors = self._upstream.ancestors
        used = {ancestor: _packages(self._run(ancestor)) for ancestor in ancestors}
        packages = {purl: package for some in used.values() for purl, package in some.items()}
        sources = {_ref(user): [*map(_ref, user.sources), *used[user]] for user in ancestors}
        # To a reader, no `dependsOn` means "made from nothing", unless it is listed as unknown.
        doubtful = [found for found in ancestors if found.gaps or found.role == "original"]
        return {
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "serialNumber": uuid.uuid4().urn,
            "version": 1,
            "metadata": {
                "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
                "tools": {"components": [{"type": "application", "name": "cas-manifest"}]},
                "component": self._component(model) | self._as_a_model(model),
            },
            "components": [*map(self._component, others), *packages.values()],
            "dependencies": [{"ref": ref, "dependsOn": refs} for ref, refs in sources.items()],
            "compositions": [{"aggregate": "unknown", "dependencies": list(map(_ref, doubtful))}],
        }

    def _run(self, ancestor: Ancestor) -> StoredRun:
        return self._upstream.shape(ancestor.id).as_run

    def _component(self, ancestor: Ancestor) -> Record:
        # Messages are for colleagues, and a bill of materials is for outsiders.
        notes = [note for note in self._notes.get(ancestor, ()) if note.key]
        run = self._run(ancestor)
        # The licence of a file that a run read is not the licence of the run.
        own = [note for note in notes if ancestor.role != "run" or note.subject == ancestor.id]
        name = printable(publishable(ancestor.name) + f":{ancestor.part}" * bool(ancestor.part))
        facts = {"id": ancestor.id, "role": ancestor.role, "commit": run.commit}
        properties = [
            *_properties("casm:", {key: text for key, text in facts.items() if text}),
            *(_property("casm:incomplete", gap) for gap in ancestor.gaps),
            *_properties("casm:param:", run.all_params),
            *_properties("casm:metric:", run.metrics),
            *(_note(note, is_inside=note.subject not in ancestor.ids) for note in notes),
        ]
        component = {
            "type": "application" if ancestor.role == "run" else "data",
            "bom-ref": _ref(ancestor),
            "name": name,
            "version": printable(ancestor.id)[:_LONGEST_VERSION],
            "hashes": self._hashes(ancestor.ids[-1]) if self._has_a_hash(ancestor) else [],
            "licenses": _licenses(own),
            "data": [{"type": "dataset", "name": name}] * _is_a_dataset(ancestor),
            "properties": properties,
        }
        return {key: value for key, value in component.items() if value}

    def _has_a_hash(self, ancestor: Ancestor) -> bool:
        shape = self._upstream.shape(ancestor.id)
        if shape.is_reference:  # A bucket's fingerprint is a hash of ETags, not of the data.
            return len(ancestor.ids) > 1 and not Location.parse(shape.name).is_bucket
        return ancestor.role not in ("run", "unknown")

    def _hashes(self, object_id: str) -> list[Record]:
        algorithm = _ALGORITHMS.get(self._layout.algorithm)
        is_valid = algorithm and self._layout.digest_of(object_id) == object_id
        return [{"alg": algorithm, "content": object_id}] if is_valid else []

    def _as_a_model(self, model: Ancestor) -> Record:
        if model.role == "run":
            return {}
        run = self._run(model.run or model)
        metrics = [{"type": printable(key), "value": _text(to)} for key, to in run.metrics.items()]
        datasets = filter(_is_a_dataset, self._upstream.ancestors)
        card = {
            "modelParameters": {"datasets": [{"ref": _ref(dataset)} for dataset in datasets]},
            "quantitativeAnalysis": {"performanceMetrics": metrics},
            "properties": _properties("casm:param:", run.all_params),
        }
        entries = list(islice(self._entries(model.ids[-1]), _MOST_ENTRIES + 1))
        files = {
            printable(path): self._hashes(str(entry.target))
            for path, entry in (entries if len(entries) <= _MOST_ENTRIES else ())
            if entry.kind == "file"
        }
        parts = [{"type": "file", "name": path, "hashes": hashes} for path, hashes in files.items()]
        return {"type": "machine-learning-model", "modelCard": card, "components": parts}

    def _entries(self, top: str) -> Iterator[tuple[str, Entry]]:
        folders = [("", top)]
        for path, folder in folders:  # The loop appends the subfolders that it finds.
            shape = self._upstream.shape(folder)
            for entry in shape.entries(self._layout.digest_length) if shape.is_folder else ():
                yield f"{path}{entry.name}", entry
                if entry.kind == "folder":
                    folders.append((f"{path}{entry.name}/", entry.target))


def _is_a_dataset(ancestor: Ancestor) -> bool:
    return ancestor.parent is not None and ancestor.role != "run"


def _escaped(text: str) -> str:
    return quote(text, safe="", errors="surrogatepass")


def _ref(ancestor: Ancestor) -> str:
    return f"casm:{_escaped(ancestor.id)}" + f":{_escaped(ancestor.part)}" * bool(ancestor.part)


def _text(value: object) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _property(name: str, value: object) -> Record:
    return {"name": printable(name), "value": _text(value)}


def _properties(prefix: str, values: Mapping[str, object]) -> list[Record]:
    return [_property(prefix + name, value) for name, value in values.items()]


def _note(note: Note, *, is_inside: bool) -> Record:
    name = ["casm", "note", note.subject * is_inside, note.key]
    return _property(":".join(filter(None, name)), note.value)


def _packages(run: StoredRun) -> dict[str, Record]:
    packages = {}
    for name, version in run.packages.items():
        version = _text(version)[:_LONGEST_VERSION]
        purl = f"pkg:pypi/{_escaped(canonicalize_name(name))}@{_escaped(version)}".removesuffix("@")
        facts = {"name": printable(name), "version": version, "purl": purl}
        packages[purl] = {"type": "library", "bom-ref": purl, **facts}
    return packages


def _licenses(notes: list[Note]) -> list[Record]:
    texts = [note.value for note in notes if note.key == "license" and note.value]
    known = {(spdx := _as_spdx(text)) or printable(text): bool(spdx) for text in texts}
    licenses: list[Record] = []
    for text, is_spdx in known.items():
        is_id = is_spdx and not any(mark in text for mark in (" ", "+", "(", "LicenseRef-"))
        if is_spdx and not is_id and len(known) == 1:  # An expression may only stand alone.
            return [{"expression": text}]
        licenses.append({"license": {"id" if is_id else "name": text}})
    return licenses


def _as_spdx(text: str) -> str | None:
    try:
        return canonicalize_license_expression(text)
    except (InvalidLicenseExpression, KeyError, RecursionError, MemoryError):
        return None  # Some releases of `packaging` raise the others, as for many brackets.
