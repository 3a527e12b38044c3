"""Checking a store from its raw keys, with none of the code under test."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from support import raw_packs

_OBJECT = re.compile(r"([0-9a-f]{2})/([0-9a-f]{62})(\.[^/]*)?")
_REF = re.compile(rb'"hash_str": "([0-9a-f]{64})"')
_PACK = re.compile(r"\.cas/packs/[0-9a-f]{24}")
_RECIPE = re.compile(r"\.cas/recipes/([0-9a-f]{2})/([0-9a-f]{62})\.(\d+)(\.cas-manifest)?")
_TAG = re.compile(r"\.cas/(tags/[^.].*|history/.+)")
_ABSENCES = re.compile(r"\.cas/(omitted/.+|erased)\.json")
_NOTES = re.compile(r"\.cas/notes/[0-9a-f]")

Snapshot = Mapping[str, bytes]
"""The bytes under each key of a store in the default layout."""


def matters(key: str) -> bool:
    """Whether the checks look at this key."""
    return any(each.fullmatch(key) for each in (_OBJECT, _PACK, _RECIPE, _TAG, _ABSENCES, _NOTES))


def folder_snapshot(folder: str) -> Snapshot:
    paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*")}
    return {
        key: path.read_bytes() for key, path in paths.items() if matters(key) and path.is_file()
    }


def bucket_snapshot(client: Any, bucket: str, prefix: str) -> Snapshot:
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/")
    keys = [item["Key"][len(prefix) + 1 :] for page in pages for item in page.get("Contents", ())]
    return {
        key: client.get_object(Bucket=bucket, Key=f"{prefix}/{key}")["Body"].read()
        for key in keys
        if matters(key)
    }


def container_snapshot(container: Any, prefix: str) -> Snapshot:
    names = {
        name[len(prefix) + 1 :]: name
        for name in container.list_blob_names(name_starts_with=f"{prefix}/")
    }
    return {key: container.download_blob(names[key]).readall() for key in filter(matters, names)}


def tag_histories(snapshot: Snapshot) -> dict[str, list[str | None]]:
    histories: dict[str, dict[str, str | None]] = {}
    for key in sorted(filter(_TAG.fullmatch, snapshot)):  # the segments, and then the tags' files
        file = json.loads(snapshot[key])
        events = {event["token"].lstrip("~"): event["id"] for event in file["history"]}
        histories.setdefault(file["name"], {}).update(events)
    return {name: list(events.values()) for name, events in histories.items()}


def _on_record(snapshot: Snapshot, start: str) -> set[str]:
    keys = (key for key in filter(_ABSENCES.fullmatch, snapshot) if key.startswith(start))
    return {each for key in keys for each in json.loads(snapshot[key])["ids"]}


def _loose(snapshot: Snapshot) -> list[tuple[str, bytes]]:
    matches = filter(None, map(_OBJECT.fullmatch, snapshot))
    return [(match[1] + match[2], snapshot[match[0]]) for match in matches]


def readable_objects(snapshot: Snapshot) -> dict[str, bytes]:
    """The bytes of each object that may be a manifest."""
    list(_packed_violations(snapshot, set(), objects := _loose(snapshot)))
    return dict(objects)


def violations(snapshot: Snapshot) -> Iterator[str]:
    """Bytes that are not their id's, and recipes, manifests and tags that lack a part."""
    objects = _loose(snapshot)
    present = {object_id for object_id, _ in objects}
    yield from _packed_violations(snapshot, present, objects)
    present |= _on_record(snapshot, "")
    for object_id, data in objects:
        if hashlib.sha256(data).hexdigest() != object_id:
            yield f"the bytes of {object_id} do not hash to it"
        for child in map(bytes.decode, _REF.findall(data)):
            if child not in present:
                yield f"the manifest {object_id} lacks {child}"
    for name, history in tag_histories(snapshot).items():
        if history[-1] is not None and history[-1] not in present:
            yield f"the tag {name} lacks {history[-1]}"


def unretained(snapshot: Snapshot, retained: Iterable[Sequence[str]]) -> Iterator[str]:
    """What is lost of the `retained` manifests, each given as its id and the token of its note."""
    present = {match[1] + match[2] for match in filter(None, map(_OBJECT.fullmatch, snapshot))}
    files = (json.loads(snapshot[key]) for key in filter(_NOTES.fullmatch, snapshot))
    tokens = {note["token"] for file in files for note in file["notes"]}
    for manifest, token in retained:
        if manifest not in present:
            yield f"the version {manifest}, which a rule keeps, is lost"
        if token not in tokens:
            yield f"the acknowledged note on {manifest} is lost"


def unerased(snapshot: Snapshot) -> Iterator[str]:
    """Erased blobs that are still there. After a gc with no writer beside it, there are none."""
    present = {match[1] + match[2] for match in filter(None, map(_OBJECT.fullmatch, snapshot))}
    list(_packed_violations(snapshot, present, []))
    for each in present & _on_record(snapshot, ".cas/erased"):
        yield f"the erased blob {each} is still there"


def _packed_violations(
    snapshot: Snapshot, present: set[str], manifests: list[tuple[str, bytes]]
) -> Iterator[str]:
    """It adds the packed objects to `present`, and the manifests among them to `manifests`."""
    chunks: dict[tuple[bytes, bytes], bytes] = {}
    for key in filter(_PACK.fullmatch, snapshot):
        try:
            for row, data in raw_packs.chunks(key, snapshot[key]):
                chunks[row.digest, row.kind] = data
                if (hashlib.sha256(data).digest(), len(data)) != (row.digest, row.size):
                    yield f"the bytes of {row.digest.hex()} do not hash to it"
        except ValueError:
            yield f"{key} is damaged"
    present.update(digest.hex() for digest, kind in chunks if kind == b"b")
    for match in filter(None, map(_RECIPE.fullmatch, snapshot)):
        present.add(object_id := match[1] + match[2])
        try:
            rows = raw_packs.rows(match[0], snapshot[match[0]])
            data = b"".join(chunks[row.digest, row.kind] for row in rows)
        except ValueError:
            yield f"{match[0]} is damaged"
        except KeyError as error:
            if object_id not in _on_record(snapshot, ".cas/erased"):
                yield f"the recipe {object_id} lacks {error.args[0][0].hex()}"
        else:
            if (hashlib.sha256(data).hexdigest(), len(data)) != (object_id, int(match[3])):
                yield f"the bytes of {object_id} do not hash to it"
            elif match[4]:
                manifests.append((object_id, data))
