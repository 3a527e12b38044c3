"""Our timed library calls, and the floors that they are compared with.

Imports and opening a store are outside the timing. The whole command, timed beside each, has them.
"""

import hashlib
import json
import os
import sys
from datetime import timedelta
from functools import cache, reduce
from importlib import import_module
from pathlib import Path

import cas_manifest as cas
from benchmarks.timing import expect, timed


def sha256(path: str) -> None:
    with timed(), open(path, "rb") as file:
        hashlib.file_digest(file, "sha256")


def read_hash_parse(root: str, count: str) -> None:
    paths = [str(path) for path in Path(root).glob("??/*")]
    with timed():
        for path in paths:
            with open(path, "rb") as file:
                data = file.read()
            hashlib.sha256(data).hexdigest()
            json.loads(data)
    expect(len(paths), count)


def put_file(location: str, path: str) -> None:
    store = cas.open_store(location)
    with timed():
        store.put(path)
    expect(store.size(), os.path.getsize(path))


def put_folder(location: str, path: str) -> None:
    store, dump = cas.open_store(location), cas.Directory.dump
    with timed():
        dump(Path(path), store)
    expect(store.count(), len(os.listdir(path)) + 1)


def copy(source: str, destination: str, count: str) -> None:
    stores, copy_closure = (cas.open_store(source), cas.open_store(destination)), cas.copy_closure
    with timed():
        report = copy_closure(*stores, "data")
    expect(len(report.copied), count)


def bare_puts(source: str, bucket: str, prefix: str) -> None:
    """The requests of an upload alone: no walk, lookup, pin, read or hash."""
    from obstore.store import S3Store

    from cas_manifest.support.parallel import map_parallel

    files = {path.relative_to(source): path.read_bytes() for path in Path(source).glob("??/*")}
    store = S3Store(bucket, prefix=prefix, client_options={"allow_http": True})
    with timed():
        map_parallel(lambda key: store.put(str(key), files[key]), files, 64)
    expect(len(store.list().collect()), len(files))


def walk(location: str, count: str) -> None:
    import_module("networkx")
    store, function = cas.open_store(location), cas.walk
    with timed():
        graph = function(store, "data")
    expect(len(graph), count)


def impact(location: str, name: str, count: str) -> None:
    import_module("networkx")
    store, function = cas.open_store(location), cas.impact
    with timed():
        graph = function(store, name)
    expect(len(graph), count)


def gc(location: str, count: str) -> None:
    store, collect_garbage = cas.open_store(location), cas.collect_garbage
    with timed():
        report = collect_garbage(store, grace=timedelta(0))
    expect(len(report.garbage), count)


def read_column(location: str, column: str, total: str) -> None:
    store = cas.open_store(location)
    with timed():
        part = cas.Registry(store, [cas.Frame]).load("table").unpack(store, columns=[column])
    expect(part.sum().to_dict(), {column: float(total)})


def read_files(location: str, original: str, log: str, *names: str) -> None:
    """Read files of the folder tagged `data`. `log` gets the sizes of the manifests on the way."""
    store, sizes = cas.open_store(location), []

    @cache
    def entries(folder: str) -> dict[str, str]:
        manifest = Path(store.get(folder).abspath).read_bytes()
        sizes.append(len(manifest))
        listed = cas.Directory.model_validate(json.loads(manifest)["value"]).entries
        return {each.name: each.ref.hash_str for each in listed}

    with timed():
        top = cas.Tags(store)["data"]
        for name in names:
            blob = reduce(lambda folder, part: entries(folder)[part], name.split("/"), top)
            found = Path(store.get(blob).abspath).read_bytes()
            expect(found == Path(original, name).read_bytes(), True)
    Path(log).write_text(" ".join(map(str, sizes)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
