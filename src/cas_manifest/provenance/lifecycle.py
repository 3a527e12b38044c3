"""The state of an open run, and how the run is stored when it ends or fails."""

import io
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import NoReturn

from cas_manifest.errors import AccessDeniedError, CasError, InvalidInputError, TagConflictError
from cas_manifest.files.blobs import Blobs
from cas_manifest.format.shapes import shape_of
from cas_manifest.graph.reader import read_node
from cas_manifest.operations.tag import Tags
from cas_manifest.provenance.context import Context
from cas_manifest.provenance.draft import Result, RunDraft, store_run
from cas_manifest.provenance.failures import failure_of
from cas_manifest.provenance.ranks.sharing import Ranks
from cas_manifest.provenance.store_reads import inputs_read
from cas_manifest.provenance.tracking import Tracker
from cas_manifest.ref import BlobRef, Ref
from cas_manifest.store.journal import Journal, Read, unnoted
from cas_manifest.store.lease import Lease
from cas_manifest.store.segments import SegmentWriter
from cas_manifest.store.store import Store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.waiting import log


class RunLifecycle:
    """The base of `Recorder`. It holds an open run's state, and stores the run when it ends."""

    def __init__(self, fs: HashFS, draft: RunDraft, context: Context, lease: Lease) -> None:
        self.step = draft.step
        self.draft = draft
        self.context = context
        self.store = lease.store
        self._fs = fs
        self._lease = lease
        self._loaded = ExitStack()
        self._lock = threading.RLock()
        self._failing = threading.Lock()
        self._pid = os.getpid()
        self._ended = False
        self._result: Result | None = None
        self._checkpoints: set[str] = set()
        self.journal = Journal(self._on_read)
        about = {"step": draft.step, "started": draft.started.isoformat()}
        self.segments = SegmentWriter(self.store, about)
        self.tracker = Tracker(self.segments, draft.metrics, context.secrets.in_name)
        self.failed_as: Ref | None = None
        """The Ref of the FailedRun, once a block that raised has ended."""
        self.ranks = Ranks(self.store, draft, self.tracker)

    @property
    def result(self) -> Result:
        if self._result is None:
            reason = "failed" if self._ended else "is recorded only when its block ends"
            raise self.draft.error(f"{reason}, so it has no Refs to give.")
        return self._result

    @unnoted()
    def protect(self, ids: set[str]) -> None:
        """Keep these objects from gc until the run ends."""
        if ids:
            # Take the lock inside the transaction. In the other order, a thread could hold the lock
            # while it waits for gc, and block a thread that gc is waiting for.
            with self._lease.transaction(), self._lock:
                self._lease.add(ids)

    def keep_bytes(self, data: bytes, extension: str = "") -> BlobRef:
        """Store a blob for the run's own record, and keep it from gc until the run ends."""
        with self.store.transaction():
            blob = Blobs(self.store).add(io.BytesIO(data), extension)
            self.protect({blob.hash_str})
        return blob

    @unnoted()
    def end(self, error: BaseException | None) -> None:
        """Store the run, as failed if there is an `error`, and close the values that it loaded."""
        self._ended = True
        # Only the process that opened the run may end it. While Python shuts down, waiting for
        # another thread would hang, so a run that is still open then is left as lost.
        if self._pid != os.getpid() or sys.is_finalizing():
            return
        with self._loaded, closing(self.segments), closing(self.ranks):
            if error is not None:
                self.ranks.fail(error)
                self.store_failure(error)
                return
            try:
                self._store_and_tag()
            except BaseException as problem:
                self.store_failure(problem)
                raise

    @unnoted()
    def store_failure(self, error: BaseException) -> None:
        """Store the run as a FailedRun. If that fails too, only log it, so that `error` is seen."""
        # The lock is never released: only the first failure counts, whichever thread reports it.
        if self._result or not self.ranks.records_failure or not self._failing.acquire(False):
            return
        context = self.context
        try:
            self.draft.cache = None
            with self._lease.transaction(defer=True):
                draft = self._complete()  # It learns secrets that the error may repeat.
                failure = failure_of(error, context.secrets, quotes_code=context.keeps_source)
                stored = store_run(self._fs, draft.failed(failure))
            self.failed_as = Ref(stored.id)
        except Exception as problem:
            log.warning("The failure of %s could not be recorded. %s", self.step, problem)
        finally:
            self.segments.close(keep=not self.failed_as)

    def __reduce__(self) -> NoReturn:
        raise self._wrong_process()

    def _wrong_process(self) -> InvalidInputError:
        return self.draft.error(
            "belongs to the process that opened it. Have a worker return its results to that "
            "process, or open a run of its own."
        )

    def _require_open(self) -> None:
        if self._pid != os.getpid():
            raise self._wrong_process()
        if self._ended:
            raise self.draft.error("has ended. Load, save and log inside its block.")

    def _own_checkpoint(self, ref: Ref) -> Ref | None:
        """If `ref` is a checkpoint of this step, continue its curves and return its Run's Ref.

        Return None for anything else.
        """
        run_id, run = None, None
        with suppress(CasError), self._lease.reading():  # `use` accepts unreadable objects.
            output = shape_of(read_node(self.store, ref.hash_str).manifest)
            if run_id := output.run(self.store.layout.digest_length):
                run = shape_of(read_node(self.store, run_id).manifest).as_run
        if not (run_id and run and run.is_checkpoint and run.step == self.step):
            return None
        if run.started != self.draft.started.isoformat():  # Or else this very run made it.
            self.tracker.resume(self.store, run)
        return Ref(run_id)

    def _on_read(self, read: Read) -> None:
        if read.id and read.is_certain and read.identity == self.store.identity:
            with suppress(CasError):  # If the object is gone, the end of the run warns of that.
                self.protect({read.id})

    def _complete(self) -> RunDraft:
        inputs, reads = inputs_read(
            self._fs, self._lease, self.draft, self.journal, self._checkpoints
        )
        for used in inputs.values():
            used.resumed_run = None if used.reference else self._own_checkpoint(used.ref)
        with self._lock:
            draft = self.context.complete(self.draft)
        curves = draft.curves if draft.reused else self.tracker.store(self.store)
        return replace(draft, inputs=inputs | draft.inputs, store_reads=reads, curves=curves)

    def _store_and_tag(self) -> None:
        self._result = self.ranks.record("the end of the run", self._complete, self._commit)
        if not self._result:
            with self._lease.transaction(defer=True):
                self._commit(self._complete())

    def _commit(self, draft: RunDraft) -> Result:
        with self._lease.transaction() as tx:
            result = store_run(self._fs, draft)
            refusal = None
            try:
                set_tags(self.store, draft.tags, draft.expected_tags, result)
            except (InvalidInputError, TagConflictError, AccessDeniedError) as error:
                refusal = error  # The Run is stored even if a tag cannot be set.
            tx.write_deferred()
            self._result = result
            if refusal:
                raise refusal
        return result


def set_tags(
    store: Store, tags: Mapping[str, str | None], expected: Mapping[str, str], result: Result
) -> None:
    # Set `x` before `x:sub`, so that the check sees whether `x:sub` hides a path inside `x`.
    for tag, name in sorted(tags.items(), key=lambda item: item[0].count(":")):
        target = result.target(name)
        if tag in expected:
            Tags(store).compare_and_set(tag, expected[tag], target)
        else:
            Tags(store)[tag] = target
