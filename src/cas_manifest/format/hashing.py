"""Hashing and checking bytes while they are streamed."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from cas_manifest.errors import IntegrityError
from cas_manifest.format.layout import Layout
from cas_manifest.support.parallel import stop_if_cancelled
from cas_manifest.support.streams import Chunk

_BYTES_BEFORE_A_THREAD = 2 * 1024 * 1024
_BYTES_AHEAD = 8 * 1024 * 1024
HOW_TO_HEAL = (
    "`casm put PATH --rehash` restores it from the original files, and "
    "`casm verify --repair-from LOCATION` from another store."
)


class Hashed:
    """Yields chunks and hashes them. `id` and `size` are final once all have been read.

    A large object is hashed on a second thread while the consumer writes it.
    """

    def __init__(self, chunks: Iterable[Chunk], layout: Layout) -> None:
        self._chunks = chunks
        self._hash = layout.new_hash(b"")
        self.size = 0

    @property
    def id(self) -> str:
        return self._hash.hexdigest()

    def __iter__(self) -> Iterator[Chunk]:
        chunks = iter(self._chunks)
        for chunk in chunks:
            self.size += len(chunk)
            self._hash.update(chunk)
            yield chunk
            if self.size >= _BYTES_BEFORE_A_THREAD:
                yield from self._overlapped(chunks)

    def _overlapped(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        pending: list[tuple[int, Future[None]]] = []
        with ThreadPoolExecutor(1) as thread:
            for chunk in chunks:
                stop_if_cancelled()
                self.size += len(chunk)
                pending.append((self.size, thread.submit(self._hash.update, chunk)))
                yield chunk
                while self.size - pending[0][0] >= _BYTES_AHEAD:
                    pending.pop(0)[1].result()

    def drain(self) -> str:
        """Hash all remaining chunks, and return the id."""
        for _ in self:
            pass
        return self.id


def verified(
    chunks: Iterable[Chunk], object_id: str, layout: Layout, where: str
) -> Iterator[Chunk]:
    """Yield `chunks`, and then raise `IntegrityError` if they do not hash to `object_id`."""
    hashed = Hashed(chunks, layout)
    yield from hashed
    if hashed.id != object_id:
        raise corrupt(object_id, where)


def corrupt(
    object_id: str, where: str, cause: str = "its bytes do not hash to its id"
) -> IntegrityError:
    return IntegrityError(f"Object {object_id} in {where} is corrupt: {cause}. {HOW_TO_HEAL}")
