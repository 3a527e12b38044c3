"""Reading a new version of a large file mostly from the old version in the work tree."""

from collections.abc import Iterator, Mapping, Sequence

from cas_manifest.files.blobs import Blobs
from cas_manifest.store.objects import Use
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.support.streams import Chunk


class PatchingBlobs(Blobs):
    """Reads blobs, taking unchanged chunks from old files on disk instead of from the store.

    `similar` maps the id of a new blob to (path, blob) of the old file that it will replace.
    """

    def __init__(self, store: Store, similar: Mapping[str, tuple[str, Stored]]) -> None:
        super().__init__(store, cached=False)
        self._similar = similar

    def read_each(self, wanted: Sequence[Stored], use: Use, total: int = 0) -> None:
        erased = self.erasures()

        def use_patched(at: int, chunks: Iterator[Chunk]) -> None:
            blob = wanted[at]
            if blob.id in self._similar and blob.id not in erased:
                chunks = self.store.objects.patched(blob, *self._similar[blob.id]) or chunks
            use(at, chunks)

        super().read_each(wanted, use_patched, total)
