"""A small store, on which real writers and a real collector take turns at backend calls."""

import itertools
import os
import time
import types
from collections.abc import Iterator
from functools import partial, wraps

from cas_manifest import Tags, collect_garbage, open_store
from cas_manifest.backends.file_lock import FileLock
from cas_manifest.backends.folder import STAGING, FolderBackend
from cas_manifest.store.guards import folder as local_guard
from cas_manifest.support import waiting
from support import invariants
from tests.safety.scheduler import Play, Step, current_actor
from tests.support.artifacts import NO_GRACE, blob, item
from tests.support.memory_backend import memory_store

OLD_LEAF = b"old garbage"
_OBJECTS = tuple("0123456789abcdef")

_STEPS = {
    "list": lambda prefix, descend=None: ((prefix,) if prefix else _OBJECTS, False),
    "find": lambda stems, every, folder="": (tuple(folder + stem for stem in stems), False),
    "list_metadata": lambda keys: (tuple(keys), False),
    "read": lambda key, limit=None, start=0: ((key,), False),
    "stream": lambda key, size: ((key,), False),
    "write": lambda key, chunks, size: ((key,), True),
    "swap": lambda key, data, version: ((key,), True),
    "delete": lambda keys: (tuple(keys), True),
    "now": lambda: ((), False),
    "sync": lambda: ((), False),
    "tidy": lambda abandoned: ((STAGING,), True),
}
# In a folder a write is two steps, and a kill can come between them.
_FOLDER_STEPS = {name: step for name, step in _STEPS.items() if name != "write"} | {
    "entry": lambda key: ((key,), False),
    "stage": lambda *arguments, **options: ((f"{STAGING}file",), False),
    "publish": lambda staged, key: ((key, f"{STAGING}{key}"), True),
    "discard": lambda staged: ((), False),
    "touch": lambda key: ((key,), True),
}


class World:
    """A store with the tag `kept` and the garbage `parent` -> `leaf`."""

    _CHANGING = (".cas/tags/",)

    def __init__(self, kind, make_store, monkeypatch):
        self.kind = kind
        self._furnish(make_store)
        self.acknowledged = {}
        self._backend = self.store.backend
        self._stores = {}
        self._ticks = itertools.count(int(time.time()) + 3600)
        self.remember()
        _stop_the_clock(monkeypatch)
        for name in ("try_acquire", "release"):
            monkeypatch.setattr(FileLock, name, _lock_step(getattr(FileLock, name)))

    def _furnish(self, make_store):
        self.store = memory_store() if self.kind == "memory" else make_store(self.kind)
        self.leaf = blob(self.store, OLD_LEAF)
        self.parent = item(self.store, "old parent", self.leaf)
        Tags(self.store)["kept"] = self.kept = blob(self.store, b"kept")
        self.source = make_store("local")

    def remember(self):
        """Make the present state the one that each play starts from."""
        keys = [entry.key for entry in self._backend.list("") if "/pins/" not in entry.key]
        self._start = {key: self._backend.read(key).data for key in keys}

    def start(self, *, watched=True, **works):
        """A `Play` from the starting state. Each work is called with this world and a store."""
        present = {entry.key for entry in self._backend.list("")}
        self._backend.delete(list(present - self._start.keys()))
        for key, data in self._start.items():
            if key not in present or key.startswith(self._CHANGING):
                self._backend.write(key, [data], len(data))
        self.acknowledged = {"kept": self.kept}
        self._seen = dict(self._start)
        bound = {name: partial(work, self, self._store_for(name)) for name, work in works.items()}
        return Play(bound, self._after if watched else lambda step: None)

    def _after(self, step):
        """Check invariants 1 and 2 after each step that wrote or deleted an object or a tag."""
        if step.writes and (keys := list(filter(invariants.matters, step.prefixes))):
            for key in keys:
                self._seen.pop(key, None)
                if content := self._backend.read(key):
                    self._seen[key] = content.data
            self._check(self._seen)

    def check(self):
        """Check the whole store afresh, and that it has every acknowledged tag."""
        keys = filter(invariants.matters, (entry.key for entry in self._backend.list("")))
        snapshot = {key: self._backend.read(key).data for key in keys}
        self._check(snapshot)
        histories = invariants.tag_histories(snapshot)
        for name, target in self.acknowledged.items():
            assert histories[name][-1] == target, f"the tag {name} is lost"

    def _check(self, snapshot):
        if found := list(invariants.violations(snapshot)):
            raise DataLostError(found[0])

    def open(self):
        """The store as another process would have it."""
        if self.kind == "memory":
            return memory_store(self._backend.files)
        return open_store(self.store.location)

    def _store_for(self, name):
        if name not in self._stores:
            self._stores[name] = store = self.open()
            self._intercept(store.backend)
        return self._stores[name]

    def _intercept(self, backend):
        backend.workers = 1
        in_folder = isinstance(backend, FolderBackend)
        if in_folder:
            backend.touch = self._dating(backend, backend.touch, lambda key: key)
            backend.publish = self._dating(backend, backend.publish, lambda staged, key: key)
        for name, describe in (_FOLDER_STEPS if in_folder else _STEPS).items():
            setattr(backend, name, _stepwise(name, getattr(backend, name), describe))
        delete = backend.delete  # a batch is not atomic
        backend.delete = lambda keys: [delete([key]) for key in keys]

    def _dating(self, backend, method, key_of):
        """Give each change a time of its own. The kernel's coarse clock would vary the runs."""

        def call(*arguments):
            result = method(*arguments)
            if result is not False:
                os.utime(backend.path(key_of(*arguments)), (0, next(self._ticks)))
            return result

        return call


class DataLostError(AssertionError):
    """Invariant 1 or 2 does not hold."""


def collect(world, store):
    collect_garbage(store, grace=NO_GRACE)


def _stepwise(name, method, describe):
    def call(*arguments, **options):
        actor = current_actor()
        if actor is None or actor.inside_step:
            return method(*arguments, **options)
        actor.before(Step(name, *describe(*arguments, **options)))
        actor.inside_step = True
        try:
            result = method(*arguments, **options)
            return iter(list(result)) if isinstance(result, Iterator) else result
        finally:
            actor.inside_step = False

    return call


def _lock_step(method):
    @wraps(method)
    def call(lock, **options):
        actor = current_actor()
        # The kernel frees a dead process's locks, so the dead may still release.
        if actor and not actor.inside_step and not (actor.dead and method.__name__ == "release"):
            which = f"lock {os.fstat(lock._descriptor).st_ino}."
            actor.before(Step(method.__name__, (which,), True))
        return method(lock, **options)

    return call


def _stop_the_clock(monkeypatch):
    """Nobody times out, and a pause between polls hands over to the other actors."""

    def pause(seconds):
        current_actor().waiting = True

    clock = types.SimpleNamespace(monotonic=lambda: 0.0, sleep=pause)
    monkeypatch.setattr(waiting, "time", clock)
    monkeypatch.setattr(local_guard, "time", clock)
