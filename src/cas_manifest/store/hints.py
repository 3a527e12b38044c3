"""Hints: small files that tell the step cache which recorded Runs it may be able to reuse.

A hint does not keep its Run from gc, so the Run may be gone, and no hint is believed unchecked.
Each file `.cas/steps/HASH` is a JSON list of hints, newest first. Some also name, under `output`
and `part`, what was last written to a path or what has a certain content.
"""

import hashlib
import json
from collections.abc import Set
from contextlib import suppress
from typing import Any

from cas_manifest.errors import AccessDeniedError
from cas_manifest.store.base import BaseStore
from cas_manifest.support.parallel import map_parallel

_HINTS = ".cas/steps/"
_MOST_BYTES = 16 * 2**20
_RUNS_IN_A_HINT = 4

Hint = dict[str, Any]
"""A JSON object with a Run's id under the key `run`."""


def read_hints(store: BaseStore, subject: str) -> list[Hint]:
    """Return pointers to recorded Runs that may match the cache key `subject`, newest first."""
    return _read(store, _key(subject))


def add_hint(store: BaseStore, subject: str, hint: Hint, earlier: list[Hint]) -> None:
    """Store `hint`, a pointer to a Run, under the cache key `subject`, ahead of `earlier` hints.

    A concurrent write may overwrite it. The only harm is that a step runs again.
    """
    data = json.dumps([hint, *earlier][:_RUNS_IN_A_HINT]).encode()
    with suppress(AccessDeniedError):
        store.backend.write(_key(subject), [data], len(data))


def drop_hints(store: BaseStore, kept: Set[str], cutoff: float) -> None:
    """Delete step-cache files that are older than `cutoff` and point to no Run in `kept`."""
    keys = [entry.key for entry in store.backend.list(_HINTS) if entry.modified < cutoff]
    found = map_parallel(lambda key: _read(store, key), keys, store.objects.workers)
    runs = ([hint["run"] for hint in hints] for hints in found)
    store.backend.delete([key for key, ids in zip(keys, runs, strict=True) if kept.isdisjoint(ids)])


def _key(subject: str) -> str:
    return _HINTS + hashlib.sha256(subject.encode(errors="surrogatepass")).hexdigest()


def _read(store: BaseStore, key: str) -> list[Hint]:
    content = store.backend.read(key, _MOST_BYTES)
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        hints = json.loads(content.data) if content else []
        return [hint for hint in hints if store.layout.digest_of(str(hint["run"])) == hint["run"]]
    return []
