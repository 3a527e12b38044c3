"""Data that packs have something to do with, and a look at what they hold."""

import io
import random

from cas_manifest import S3HashFS, open_store
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.getting import file_chunks
from cas_manifest.format.layout import PACKS
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import FILE

KIB, MIB = 1024, 1024**2


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def put_file(store, data):
    """Store bytes as a File, and give its id."""
    with store.writing():
        ref = Blobs(store).add(io.BytesIO(data))
        fields = {"name": "file", "data": {"hash_str": ref.hash_str, "blob_size": ref.blob_size}}
        return store.put(io.BytesIO(encode_manifest(FILE, fields))).id


def get_file(store, name):
    """The bytes of a File, through a new handle."""
    return b"".join(file_chunks(reopened(store), name))


def reopened(store):
    """A handle that remembers nothing. A new boto3 client would take longer than most tests."""
    if not isinstance(store, S3HashFS):
        return open_store(store.location)
    return S3HashFS.over(store.backend, store.layout, None, 60)


def make_folder(root, contents):
    root.mkdir(parents=True)
    for number, data in enumerate(contents):
        (root / str(number)).write_bytes(data)
    return root


def keys(store, folder=PACKS):
    return sorted(entry.key for entry in store.backend.list(folder))
