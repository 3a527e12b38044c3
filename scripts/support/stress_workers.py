"""The processes of the stress run. They are forked from one that has imported this module."""

import io
import os
import random
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import boto3
import botocore.loaders
import botocore.session
from hashfs import HashAddress

import cas_manifest as cas
from cas_manifest import Tags, collect_garbage, copy_closure, open_store
from cas_manifest.errors import (
    BusyError,
    ErasedError,
    MissingObjectError,
    OmittedError,
    UnknownTagError,
    UnreachableError,
)
from cas_manifest.store.guards import bucket as s3_guard
from cas_manifest.store.guards import folder as local_guard
from support import stress_edits
from support.azure_server import point_azure_at
from support.s3_server import S3Server, point_boto3_at
from support.stress_journal import Journal
from support.stress_packed import dump_folder, read_folder
from support.stress_removals import remove_something

WRITERS = 4
_LEAVES_IN_USE = 6
_TAGS_PER_WRITER = 2
_SECONDS_BETWEEN_READS = 0.1
_SHARE_OF_REMOVALS = 0.35
_SHARE_OF_AUDITS = 0.15
_STEPS_PER_LIFE = 100_000  # so that an orphan ends by itself


class Bundle(cas.Serializable[list[Any]]):
    """Nested lists of bytes."""

    parts: list[cas.Ref]

    @classmethod
    def pack(cls, inst: list[Any], fs: Any) -> "Bundle":
        addresses = [
            cls.dump(part, fs) if isinstance(part, list) else fs.put(io.BytesIO(part))
            for part in inst
        ]
        return cls(parts=[cas.Ref(address) for address in addresses])

    def unpack(self, fs: Any) -> list[Any]:
        return list(self.parts)


@dataclass(frozen=True)
class Job:
    """All that one process needs. `kills` and `steps` are shared counters."""

    location: str
    endpoint: str
    scratch: Path
    slot: int
    seed: str
    unprotected: bool
    packed: bool
    kills: Any
    steps: Any

    @property
    def journal(self) -> Journal:
        return Journal(self.scratch / "journal")

    def open(self) -> cas.Store:
        point_boto3_at(self.endpoint)
        point_azure_at(self.endpoint)
        cache = self.scratch / f"cache-{self.slot}"
        os.environ["CASM_CACHE_DIR"] = f"{cache}-tables"
        tempfile.tempdir = str(self.scratch)  # a killed reader leaves its folder behind
        if self.location.startswith("s3://") and self.slot == 0:
            info = cas.S3CasInfo(*self.location.removeprefix("s3://").split("/"))
            client = S3Server("proxy", self.endpoint).client(retries={"mode": "standard"})
            return cas.S3HashFS(cache, client, info)
        return open_store(self.location, cache=cache)

    def archive(self) -> cas.Store:
        return open_store(self.scratch / "archive", create=True)

    def repeat(self, step: Callable[[cas.Store], None]) -> None:
        """Run `step` until killed. Only a failure of the network is no violation."""
        store = None
        for _ in range(_STEPS_PER_LIFE):
            try:
                store = self.open() if store is None else store
                step(store)
            except UnreachableError:
                self.journal.note("count", "operations that gave up on the network", 1)
            except ErasedError:
                self.journal.note("count", "reads and writes refused for an erasure", 1)
            except Exception:
                self.journal.note("violation", traceback.format_exc(limit=-3))
            self.steps[self.slot] += 1


def collector(job: Job) -> None:
    def collect(store: cas.Store) -> None:
        repacked: set[str] = set()

        def watch(progress: cas.Progress) -> None:
            if progress.stage == "Repacking" and progress.total:
                repacked.add(progress.stage)

        try:
            if chance.random() < _SHARE_OF_REMOVALS:
                with suppress(UnknownTagError, MissingObjectError):  # untagged or absent meanwhile
                    if done := remove_something(store, job.archive(), chance):
                        job.journal.note("count", done, 1)
                return
            report = collect_garbage(store, grace=timedelta(0), progress=watch)
        except BusyError:
            # There is one collector at a time, so the holder is a dead one.
            if (holder := store.guard.holder()) and store.guard.unlock(holder):
                job.journal.note("count", "dead sweeps unlocked", 1)
        else:
            job.journal.note("count", "collections finished", 1)
            job.journal.note("count", "objects that they deleted", len(report.garbage))
            if repacked:
                job.journal.note("count", "collections that moved needed chunks", 1)

    chance = random.Random(job.seed)
    job.repeat(collect)


def reader(job: Job) -> None:
    def read(store: cas.Store) -> None:
        tags, name = Tags(store), chance.choice(names)
        try:
            history = tags.history(name)
        except UnknownTagError:
            return
        if (root := history[-1].id) is None:
            return
        try:
            read_folder(root, store)
        except (ErasedError, OmittedError):
            job.journal.note("count", "reads of what was erased or evicted", 1)
        except MissingObjectError:
            if tags.history(name) == history:
                raise
            job.journal.note("count", "reads of what was untagged and collected meanwhile", 1)
        else:
            job.journal.note("count", "artifacts read back", 1)

    def read_and_rest(store: cas.Store) -> None:
        started = time.monotonic()
        read(store)
        time.sleep(time.monotonic() - started + _SECONDS_BETWEEN_READS)

    chance = random.Random(job.seed)
    names = [f"writer-{slot}/{at}" for slot in range(WRITERS) for at in range(_TAGS_PER_WRITER)]
    names.append("anchor")
    job.repeat(read_and_rest)


def writer(job: Job) -> None:
    if job.unprotected:
        s3_guard._Pinning.announce = lambda self, ids: None
        local_guard.FolderGuard._lock_shared = lambda self: None
    if job.slot % 2:  # gc hardly ever rests here, so some writers must pack manifests beside it.
        cas.Store.may_pack_manifests = lambda self: self.packed and self.format >= 3
    job.repeat(_Writer(job).step)


class _Writer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._chance = random.Random(job.seed)

    def step(self, store: cas.Store) -> None:
        name = f"writer-{self._job.slot}/{self._chance.randrange(_TAGS_PER_WRITER)}"
        moves = [self._dump_and_tag, self._dump_then_tag, self._copy, self._revive, self._untag]
        self._chance.choice([*moves, self._edit, self._merge])(store, name)
        if self._chance.random() < _SHARE_OF_AUDITS:
            self._note_and_retain(store)

    def _edit(self, store: cas.Store, name: str) -> None:
        stress_edits.edit(store, self._job.journal, self._chance)

    def _merge(self, store: cas.Store, name: str) -> None:
        stress_edits.merge(store, self._job.journal, self._chance, self._job.slot)

    def _note_and_retain(self, store: cas.Store) -> None:
        """Put a note on garbage, for gc to drop, and one on a version that only a rule keeps."""
        name = f"retained/{self._job.slot}"
        with store.writing():
            for _ in range(2):
                root = cas.Json.dump(self._chance.random(), store).id
                [note] = cas.Notes(store).add(root, {"license": "MIT"})
            self._tag(store, name, root)
        self._job.journal.note("retained", root, note.token)
        self._tag(store, name, None)

    def _leaves(self) -> list[int]:
        # All writers draw from the same few leaves, so most of what they write is old garbage.
        # The few move on with each kill, because a dead writer's pin keeps its own for a day.
        first = self._job.kills.value
        return self._chance.sample(range(first, first + _LEAVES_IN_USE), 2)

    def _store_value(self, store: cas.Store) -> HashAddress:
        if self._job.packed:
            return dump_folder(self._leaves(), self._job.scratch / f"work-{self._job.slot}", store)
        one, other = (f"leaf {number}\n".encode() * 50 for number in self._leaves())
        return Bundle.dump([[one], other], store)

    def _dump_and_tag(self, store: cas.Store, name: str) -> None:
        with store.writing():
            self._tag(store, name, self._dump(store))

    def _dump_then_tag(self, store: cas.Store, name: str) -> None:
        self._tag_if_still_there(store, name, self._dump(store))

    def _revive(self, store: cas.Store, name: str) -> None:
        with suppress(UnknownTagError):
            if targets := [event.id for event in Tags(store).history(name)[-4:] if event.id]:
                self._tag_if_still_there(store, name, self._chance.choice(targets))

    def _copy(self, store: cas.Store, name: str) -> None:
        packed = self._job.packed and self._chance.random() < 0.75
        location = self._job.scratch / f"source-{self._job.slot}-{'packed' if packed else 'plain'}"
        source = open_store(location, create=True, packed=packed)
        root = self._store_value(source).id
        # Before the source has it: if this process is killed, a later copy brings that history.
        self._job.journal.note("trying", name, root)
        Tags(source)[name] = root
        report = copy_closure(source, store, name, force=True)
        self._job.journal.note("acknowledged", name, root)
        self._job.journal.note("count", "objects reused", len(report.present))

    def _untag(self, store: cas.Store, name: str) -> None:
        with suppress(UnknownTagError):
            self._tag(store, name, None)

    def _dump(self, store: cas.Store) -> str:
        address = self._store_value(store)
        self._job.journal.note("count", "objects reused", int(address.is_duplicate))
        return address.id

    def _tag_if_still_there(self, store: cas.Store, name: str, root: str) -> None:
        try:
            self._tag(store, name, root)
        except MissingObjectError:
            self._job.journal.note("count", "tags refused because gc came first", 1)

    def _tag(self, store: cas.Store, name: str, root: str | None) -> None:
        self._job.journal.note("trying", name, root)
        if root is None:
            del Tags(store)[name]
        else:
            Tags(store)[name] = root
        self._job.journal.note("acknowledged", name, root)


def _share_service_descriptions() -> None:
    """Parse boto3's description of S3 once, and not in each of a thousand processes."""
    loader = botocore.loaders.create_loader()
    botocore.session.create_loader = botocore.loaders.create_loader = lambda search_path=None: (
        loader
    )
    keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
    boto3.Session(**keys).client("s3", "us-east-1", endpoint_url="http://127.0.0.1:1")


_share_service_descriptions()
