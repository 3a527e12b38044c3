"""Lowers the sizes at which work is split into batches, so that a few files meet each of them.

`pytest -p tests.support.small_batches` runs any test that way.
"""

import pytest

from cas_manifest.files import getting
from cas_manifest.files.intake import manifests, storing
from cas_manifest.graph import indexing, nodes
from cas_manifest.operations import copy_plan, verify
from cas_manifest.store import claims, objects, writer
from cas_manifest.store.guards import bucket
from cas_manifest.store.packs import filling, index, inventory, packer, table
from cas_manifest.support import ids


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for module, name, size in [
        (ids, "MOST_PLAIN", 0),
        (manifests, "ENTRIES_PER_ROUND", 2),
        (storing, "_FILES_WORTH_LOOKING_AHEAD", 2),
        (getting, "_FILES_AT_ONCE", 2),
        (indexing, "_BYTES_PER_READ", 100),
        (nodes, "_MOST_BLOBS_AS_STRINGS", 1),
        (copy_plan, "_IDS_PER_SLICE", 2),
        (verify, "_IDS_PER_REHASH", 2),
        (claims, "_MOST_WRITTEN_IDS", 2),
        (objects, "_IDS_PER_SEARCH", 2),
        (objects, "_MANY_OBJECTS", 2),
        (writer, "_UPLOADS_PER_BATCH", 2),
        (writer, "_FILES_PER_PACKER", 2),
        (bucket, "_NAMES_AT_ONCE", 2),
        (filling, "_MOST_CHUNKS", 32),
        (index, "_MOST_ROWS_TO_ENCODE_IN_MEMORY", 0),
        (inventory, "_CHUNKS_AT_ONCE", 2),
        (packer, "_IDS_WORTH_REMEMBERING", 2),
        (table, "_MOST_ROWS_TO_HOLD", 0),
    ]:
        monkeypatch.setattr(module, name, size)
