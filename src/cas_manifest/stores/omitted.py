"""The record of blobs that thin copies left out."""

import json
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping

from cas_manifest.errors import FormatError, MissingObjectError, OmittedError
from cas_manifest.parallel import map_parallel
from cas_manifest.stores.backend import Backend

OMITTED = ".cas/omitted/"


class Omissions:
    """The record as it stood when it was read. `origins` says where each blob was left."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        keys = sorted(entry.key for entry in backend.list(OMITTED) if entry.key.endswith(".json"))
        self._records = dict(
            zip(keys, map_parallel(self._read, keys, backend.workers), strict=True)
        )
        self.origins = {each: origin for origin, ids in self._records.values() for each in ids}

    def add(self, origins: Mapping[str, str]) -> None:
        """Record blobs as left out, before writing a manifest that refers to them."""
        by_origin: defaultdict[str, list[str]] = defaultdict(list)
        for object_id, origin in origins.items():
            if object_id not in self.origins:
                by_origin[origin].append(object_id)
        for origin, ids in by_origin.items():
            self._write(f"{OMITTED}{uuid.uuid4().hex}.json", origin, ids)

    def remove(self, present: Collection[str]) -> None:
        """Forget blobs that have arrived, so that losing one later counts as a loss."""
        for key, (origin, ids) in self._records.items():
            remaining = [each for each in ids if each not in present]
            if not remaining:
                self._backend.delete([key])
            elif len(remaining) < len(ids):
                self._write(key, origin, remaining)

    def absence(self, object_id: str) -> MissingObjectError:
        """The error for an object that is not in the store."""
        where = self._backend.location
        if origin := self.origins.get(object_id):
            return OmittedError(
                f"Object {object_id} was left out of a thin copy to {where}, from {origin}. "
                "A full copy from there fills it in."
            )
        return MissingObjectError(f"Object {object_id} is not in {where}.")

    def _write(self, key: str, origin: str, ids: list[str]) -> None:
        data = json.dumps({"from": origin, "ids": sorted(ids)}).encode()
        self._backend.write(key, [data], len(data))

    def _read(self, key: str) -> tuple[str, list[str]]:
        content = self._backend.read(key)
        if content is None:
            return "", []
        try:
            record = json.loads(content.data)
            return str(record["from"]), [str(each) for each in record["ids"]]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise FormatError(
                f"{key} in {self._backend.location} is damaged. "
                "Remove it, and repeat the thin copy."
            ) from error
