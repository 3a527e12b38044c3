"""Checking a store from its raw keys, with none of the code under test."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_OBJECT = re.compile(r"([0-9a-f]{2})/([0-9a-f]{62})(\.[^/]*)?")
_REF = re.compile(rb'"hash_str": "([0-9a-f]{64})"')
_TAGS = ".cas/tags/"

Snapshot = Mapping[str, bytes]
"""The bytes under each key of a store in the default layout."""


def matters(key: str) -> bool:
    """Whether the checks look at this key."""
    return key.startswith(_TAGS) or bool(_OBJECT.fullmatch(key))


def folder_snapshot(folder: str) -> Snapshot:
    paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*")}
    return {key: path.read_bytes() for key, path in paths.items() if matters(key)}


def bucket_snapshot(client: Any, bucket: str, prefix: str) -> Snapshot:
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/")
    keys = [item["Key"][len(prefix) + 1 :] for page in pages for item in page.get("Contents", ())]
    return {
        key: client.get_object(Bucket=bucket, Key=f"{prefix}/{key}")["Body"].read()
        for key in keys
        if matters(key)
    }


def tag_histories(snapshot: Snapshot) -> dict[str, list[str | None]]:
    files = [json.loads(data) for key, data in snapshot.items() if key.startswith(_TAGS)]
    return {file["name"]: [event["id"] for event in file["history"]] for file in files}


def violations(snapshot: Snapshot) -> Iterator[str]:
    """Bytes that are not their id's, and manifests and tags that lack what they refer to."""
    objects = [
        (match[1] + match[2], data)
        for key, data in snapshot.items()
        if (match := _OBJECT.fullmatch(key))
    ]
    present = {object_id for object_id, _ in objects}
    for object_id, data in objects:
        if hashlib.sha256(data).hexdigest() != object_id:
            yield f"the bytes of {object_id} do not hash to it"
        for child in map(bytes.decode, _REF.findall(data)):
            if child not in present:
                yield f"the manifest {object_id} lacks {child}"
    for name, history in tag_histories(snapshot).items():
        if history[-1] is not None and history[-1] not in present:
            yield f"the tag {name} lacks {history[-1]}"
