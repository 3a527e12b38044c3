"""Waiting, timing out and unlocking, on both backends."""

import errno
import fcntl
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from cas_manifest import Ref, Serializable, Tags, collect_garbage, open_store, verify
from cas_manifest.errors import BusyError, InvalidInputError, StoreError, UnsafeCollectionError
from cas_manifest.store.guards import folder as local_guard
from cas_manifest.store.opening import as_store
from cas_manifest.support import waiting
from tests.support.artifacts import NO_GRACE, blob, id_of, ids_in, item
from tests.support.command import CASM, casm, casm_json, casm_on_terminal
from tests.support.faults import wait_for

pytestmark = pytest.mark.also_on("s3", "boto3", "packed")
GC_THAT_STALLS = """
import sys, cas_manifest as cas
with cas.open_store(sys.argv[1]).guard.sweep() as sweep:
    sweep.exclude_writers(sys.argv[2:], {})
    print("holding", flush=True)
    sys.stdin.read()
"""


@contextmanager
def gc_about_to_delete(store, *candidates):
    with store.guard.sweep() as sweep:
        sweep.exclude_writers(candidates, {})
        yield sweep


@contextmanager
def gc_process(store, *candidates):
    command = [CASM[0], "-c", GC_THAT_STALLS, store.location, *candidates]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"holding\n"
        yield process


@contextmanager
def on_another_thread(function, *arguments, **options):
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(function, *arguments, **options)


def test_a_writer_says_why_it_waits_and_then_goes_on(store, caplog, monkeypatch):
    monkeypatch.setattr(waiting, "_SECONDS_BEFORE_SAYING", 0)
    leaf = blob(store, b"leaf")
    with ThreadPoolExecutor(1) as thread, gc_about_to_delete(store, leaf):
        put = thread.submit(blob, store, b"leaf")
        wait_for(lambda: "Waiting for gc to finish" in caplog.text)
        store.objects.delete([store.locate(leaf)])
        assert not put.done()
    assert (put.result() in store, f"(process {os.getpid()}) since 2" in caplog.text) == (
        True,
        True,
    )


def test_a_writer_times_out_and_names_the_holder(store, monkeypatch):
    leaf = blob(store, b"leaf")
    monkeypatch.setenv("CASM_TIMEOUT", "0.05")
    with gc_about_to_delete(store, leaf):
        shown = casm("tag", "model", leaf, store=store, code=1).stderr
    assert "Gave up after 0.05 s of waiting for gc" in shown
    assert (f"process {os.getpid()}" in shown, list(Tags(store))) == (True, [])


def test_on_s3_only_writers_that_need_a_candidate_wait_however_long_the_sweep(s3):
    others = [id_of(b"%d" % number) for number in range(2000)]
    impatient, wanted = open_store(s3.location, timeout=0), blob(s3, b"wanted")
    with gc_about_to_delete(s3, *others, wanted):
        Tags(impatient)["model"] = item(impatient, "unrelated")
        with pytest.raises(BusyError, match="casm unlock"):
            item(impatient, "related", wanted)


def test_a_damaged_sweep_stops_every_writer_until_it_is_unlocked(s3):
    s3.backend.write(".cas/sweep", [b"\0\0"], 2)
    with pytest.raises(BusyError, match="an unknown holder"):
        item(open_store(s3.location, timeout=0), "anything")
    assert casm_json("unlock", "--yes", store=s3)["removed"]
    assert item(s3, "anything") in s3


def test_there_is_one_gc_at_a_time(store):
    kept = blob(store, b"kept")
    with store.guard.sweep():
        with pytest.raises(BusyError, match=f"process {os.getpid()}"):
            collect_garbage(open_store(store.location, timeout=0.01), kept)
        assert store.guard.holder().pid == os.getpid()
    assert store.guard.holder() is None


def test_gc_inside_a_write_is_refused_and_does_not_wait_for_itself(store):
    with store.writing(), pytest.raises(InvalidInputError, match="inside a write"):
        collect_garbage(store, blob(store, b"kept"))


def test_in_a_folder_a_killed_gc_frees_its_lock_and_a_live_one_keeps_it(local):
    leaf = blob(local, b"leaf")
    with gc_process(local, leaf) as process:
        refusal = casm("unlock", store=local, code=1)
        assert f"(process {process.pid}) since" in refusal.stdout
        assert "still running" in refusal.stderr
        process.kill()
    assert casm_json("unlock", store=local) == {"holder": None, "removed": False}
    Tags(open_store(local.location, timeout=0))["model"] = leaf


@pytest.mark.slow
def test_on_s3_a_killed_gc_is_shown_and_unlocked_only_on_request(s3):
    Tags(s3)["kept"] = blob(s3, b"kept")
    garbage = blob(s3, b"garbage")
    with gc_process(s3, garbage) as process:
        process.kill()
    assert "casm unlock" in casm("gc", "--yes", store=s3, code=1).stderr
    shown = casm_json("unlock", "--dry-run", store=s3)
    assert (shown["holder"]["pid"], shown["removed"]) == (process.pid, False)
    assert "--yes" in casm("unlock", store=s3, code=1).stderr
    code, text = casm_on_terminal("unlock", "--store", s3.location, typed="y\n")
    assert (
        f"{waiting.user_at_host()} (process {process.pid}) since {shown['holder']['since']}" in text
    )
    assert (code, "Removed the sweep" in text) == (0, True)
    assert collect_garbage(s3, grace=NO_GRACE).garbage == {garbage}


def test_unlock_leaves_a_gc_that_began_after_the_question(s3):
    with s3.guard.sweep():
        first = s3.guard.holder()
    with s3.guard.sweep() as sweep:
        assert not s3.guard.unlock(first)
        sweep.confirm()


def test_a_live_gc_that_is_unlocked_stops_before_its_next_delete(s3):
    def unlock_once_deleting(progress):
        if progress.stage == "Deleting":
            s3.guard.unlock(s3.guard.holder())

    kept, leaf = blob(s3, b"kept"), blob(s3, b"leaf")
    item(s3, "parent", leaf)
    with pytest.raises(BusyError, match="removed while it ran"):
        collect_garbage(s3, kept, grace=NO_GRACE, progress=unlock_once_deleting)
    assert ids_in(s3) == {kept, leaf}


@pytest.mark.parametrize("kind", ["local", "plain"])
def test_in_a_folder_gc_gives_up_on_a_long_write(make_store, kind):
    fs = make_store(kind)
    kept, garbage = blob(fs, b"kept"), blob(fs, b"garbage")
    impatient = open_store(fs.root, timeout=0.05)
    with as_store(fs).writing(), on_another_thread(collect_garbage, impatient, kept) as gc:
        assert "writers to finish" in str(gc.exception())
    assert ids_in(fs) == {kept, garbage}


def test_in_a_folder_writes_that_always_overlap_do_not_starve_gc(local, monkeypatch):
    monkeypatch.setattr(local_guard, "_SECONDS_GATE_SHUT", 0.01)
    kept, garbage, done = blob(local, b"kept"), blob(local, b"garbage"), threading.Event()

    def relay():
        """Hold on until the next write has begun, or for far longer than gc first waits."""
        held = local.guard.protect()
        while not done.is_set():
            with ThreadPoolExecutor(1) as thread:
                following = thread.submit(local.guard.protect)
                with suppress(TimeoutError):
                    following.result(0.3)
                held.close(settled=True)
            held = following.result()
            started.set()
        held.close(settled=True)

    started = threading.Event()
    with on_another_thread(relay):
        try:
            assert started.wait(60)
            store = open_store(local.location, timeout=30)
            assert collect_garbage(store, kept, grace=NO_GRACE).garbage == {garbage}
        finally:
            done.set()


def test_where_locks_fail_objects_are_stored_and_tags_and_gc_refuse(tmp_path, monkeypatch):
    def no_locks(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    local = open_store(tmp_path, create=True)
    kept, garbage = item(local, "kept"), blob(local, b"garbage")
    with pytest.raises(StoreError, match="the file system has no locks"):
        Tags(local)["model"] = kept
    with pytest.raises(UnsafeCollectionError, match="cannot be locked"):
        collect_garbage(local, kept, grace=NO_GRACE)
    assert garbage in local


class Shards(Serializable[list]):
    """Packs from threads of its own, while gc is under way."""

    parts: list[Ref]

    @classmethod
    def pack(cls, inst, fs):
        shards, let_gc_run = inst
        with ThreadPoolExecutor(2) as threads:
            ids = list(threads.map(lambda data: blob(fs, data), shards))
            let_gc_run()
            ids += threads.map(lambda each: item(fs, "late", each), list(ids))
        return cls(parts=list(map(Ref, ids)))

    def unpack(self, fs):
        return self.parts


def test_what_a_pack_writes_from_its_own_threads_is_safe_from_gc(store, caplog, monkeypatch):
    def let_gc_run():
        runs.append(thread.submit(collect_garbage, other, kept, grace=NO_GRACE))
        wait_for(lambda: runs[0].done() or "Waiting for writers" in caplog.text)

    monkeypatch.setattr(waiting, "_SECONDS_BEFORE_SAYING", 0)
    monkeypatch.setattr(local_guard, "_SECONDS_GATE_SHUT", 0.05)
    kept, garbage, _ = (blob(store, data) for data in (b"kept", b"garbage", b"old"))
    other, runs = open_store(store.location), []
    with ThreadPoolExecutor(1) as thread:
        root = Shards.dump(([b"old", b"new"], let_gc_run), store)
    assert (runs[0].result().garbage, verify(store, root).ok) == ({garbage}, True)
    assert len(collect_garbage(store, kept, grace=NO_GRACE).garbage) == 5


def test_the_pin_of_a_thread_inside_two_packs_is_closed_once(watched):
    class Outer(Serializable[list]):
        inner: Ref

        @classmethod
        def pack(cls, inst, fs):
            return cls(inner=Ref(Shards.dump((inst, lambda: None), fs).id))

        def unpack(self, fs):
            return []

    sent = watched.during(lambda: Outer.dump([b"shard"], watched.store))
    closed = [request.target for request in sent if request.target.endswith(".closed")]
    assert len(closed) == len(set(closed)) == 3
