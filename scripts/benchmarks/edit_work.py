"""One changed file in a million, edited on S3 by a machine that has none of the data."""

import os
import time
from functools import partial

import cas_manifest as cas
from benchmarks.harness import CASM, Bench, command, print_verdict
from benchmarks.wire import counted
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import DIRECTORY, Entry
from cas_manifest.store.stored import Stored
from cas_manifest.support.parallel import batched

_FILES, _FILES_PER_FOLDER, _FILE_BYTES, _FILES_PER_WRITE = 1_000_000, 1000, 32, 50_000
_MB = 1_000_000


def _directory(store: cas.Store, entries: list[Entry], files: int) -> tuple[Stored, bytes]:
    fields = {"entries": [entry.encoded() for entry in entries], "files": files}
    data = encode_manifest(DIRECTORY, fields | {"size": files * _FILE_BYTES})
    return Stored(store.layout.new_hash(data).hexdigest(), "", len(data)), data


def _build(store: cas.Store, count: int) -> None:
    """Store the same distinct files as `nested` and as `flat`, as a put from a disk would."""

    def read(blobs: dict[Stored, bytes], wanted: list[Stored], use) -> None:
        for at, stored in enumerate(wanted):
            use(at, iter([blobs[stored]]))

    def say(what: str) -> None:
        print(f"  {time.monotonic() - started:4.0f} s  stored {what}")

    print(f"\nBuilding a packed bucket of {count:,} files")
    files: list[Entry] = []
    started = time.monotonic()
    with store.transaction() as tx:
        for numbers in batched(range(count), _FILES_PER_WRITE):
            blobs = {}
            for number in numbers:
                data = os.urandom(_FILE_BYTES)
                blob = store.layout.new_hash(data).hexdigest()
                blobs[Stored(blob, "", _FILE_BYTES, packed=True)] = data
                files.append(Entry(f"{number:07}.bin", "file", blob, _FILE_BYTES))
            tx.put_objects(list(blobs), partial(read, blobs))
            say(f"{len(files):,} files")
        parts = [_directory(store, some, len(some)) for some in batched(files, _FILES_PER_FOLDER)]
        folders = [Entry(f"{at:04}", "folder", part.id) for at, (part, _) in enumerate(parts)]
        tops = {
            "nested": _directory(store, folders, count),
            "flat": _directory(store, files, count),
        }
        tx.put_manifests([dict(parts), dict(tops.values())])
        say("the manifests")
        for tag, (top, _) in tops.items():
            cas.Tags(store)[tag] = top.id
    say("the tags")


def edit(bench: Bench) -> None:
    def stored_bytes() -> int:
        return sum(entry.size for entry in store.backend.list("", lambda folder: True))

    def measured(title: str, *words: object) -> tuple[int, float, float]:
        """Run a command with a cold cache. Return its requests, MB moved and MB of growth."""
        bench.use_cold_cache()
        before = stored_bytes()
        with counted(bench.server.endpoint) as traffic:
            sample = command(CASM, *words, "--store", store.location)
        moved, growth = (traffic.sent + traffic.received) / _MB, (stored_bytes() - before) / _MB
        print(
            f"\n{title}, of {count:,} files\n  {len(traffic.requests)} requests, {moved:.2f} MB "
            f"moved, {growth:+.2f} MB stored, {sample.seconds:.1f} s, {sample.peak_mib:.0f} MiB"
        )
        return len(traffic.requests), moved, growth

    def one_file(tag: str, path: str) -> tuple[object, ...]:
        (file := bench.folder / "file").write_bytes(os.urandom(4096))
        return "edit", tag, "--put", f"{path}={file}"

    count = bench.sized(_FILES)
    store = cas.open_store(f"s3://{bench.server.new_bucket()}/store", create=True, packed=True)
    _build(store, count)
    cas.Tags(store)["branch"] = "nested"
    middle, title = count // 2, "in folders of a thousand"
    path = f"{middle // _FILES_PER_FOLDER:04}/{middle:07}.bin"
    requests, moved, _ = measured(f"Editing one file {title}", *one_file("nested", path))
    print_verdict("requests", requests, 39, digits=0)
    print_verdict("MB moved", moved, 2)
    measured(f"The diff of that edit {title}", "diff", "nested~1", "nested")
    command(CASM, *one_file("branch", "0000/0000000.bin"), "--store", store.location)
    measured(f"Merging two such edits {title}", "merge", "nested", "branch", "--tag", "nested")
    for which, number in (("first", middle), ("second", middle // 2)):
        words = one_file("flat", f"{number:07}.bin")
        print_verdict("MB stored", measured(f"The {which} edit in one flat folder", *words)[2], 2)
