"""Compressing chunks.

Floats hardly compress as they lie. Split into planes, of every first byte, every second and so
on, their signs and exponents come together and do.
"""

from collections.abc import Iterable, Iterator

import zstandard

from cas_manifest.stores.packs.table import MAX_CHUNK_BYTES, DamagedError, Place
from cas_manifest.support.streams import Chunk

RAW, ZSTD = 0, 1
_PLANES = (2, 4)
"""These codecs are their number of planes."""

_SAMPLE_BYTES = 16 * 1024
_PIECES_PER_TRIAL = 16
_WORTH_IT = 0.97


class Encoder:
    """For one thread."""

    def __init__(self) -> None:
        self._plain = zstandard.ZstdCompressor(level=3, write_checksum=True)
        # Planes gain from entropy coding. Short matches in them are chance, and cost bytes.
        sparse = zstandard.ZstdCompressionParameters.from_level(
            1, min_match=7, hash_log=8, window_log=18, write_checksum=True
        )
        self._planar = zstandard.ZstdCompressor(compression_params=sparse)

    def encode_all(self, chunks: Iterable[tuple[Chunk, bool]]) -> Iterator[tuple[int, Chunk]]:
        """The codec and stored bytes of each chunk, which comes with whether it is a whole blob."""
        codec, trial_holds_for = ZSTD, 0
        for data, is_blob in chunks:
            if len(data) < _SAMPLE_BYTES:
                codec, trial_holds_for = ZSTD, 0
            elif is_blob or not trial_holds_for:
                codec, trial_holds_for = self._trial(data), 0 if is_blob else _PIECES_PER_TRIAL - 1
            else:
                trial_holds_for -= 1
            stored = self._encode(data, codec)
            yield (codec, stored) if len(stored) < len(data) else (RAW, data)

    def _trial(self, data: Chunk) -> int:
        sample = data[(len(data) - _SAMPLE_BYTES) // 2 :][:_SAMPLE_BYTES]
        best, least = RAW, len(sample)
        for codec in (ZSTD, *_PLANES):
            if (size := len(self._encode(sample, codec))) < least * _WORTH_IT:
                best, least = codec, size
        return best

    def _encode(self, data: Chunk, codec: int) -> Chunk:
        if codec == RAW:
            return data
        if codec == ZSTD:
            return self._plain.compress(data)
        import numpy as np

        array, frame, parts = np.frombuffer(data, "u1"), self._planar.compressobj(len(data)), []
        for plane in range(codec):  # a block each, so that each gets its own entropy table
            parts.append(frame.compress(array[plane::codec].copy().data))
            last = plane == codec - 1
            parts.append(frame.flush() if last else frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        return b"".join(parts)


class Decoder:
    """For one thread."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor()

    def decode(self, stored: Chunk, place: Place) -> Chunk:
        """A chunk's bytes, never more than its row says. They have yet to be hashed."""
        if place.size > MAX_CHUNK_BYTES or place.codec not in (RAW, ZSTD, *_PLANES):
            raise DamagedError
        data = stored if place.codec == RAW else self._decompress(stored, place.size)
        if len(data) != place.size:
            raise DamagedError
        return _interleaved(data, place.codec) if place.codec in _PLANES else data

    def _decompress(self, stored: Chunk, size: int) -> bytes:
        try:
            if zstandard.frame_content_size(stored) != size:  # it would allocate what that says
                raise DamagedError
            return self._zstd.decompress(stored)
        except zstandard.ZstdError:
            raise DamagedError from None


def has_checksum(stored: Chunk, place: Place) -> bool:
    """Whether decoding this chunk, which has been done, would have noticed damage."""
    return place.codec != RAW and zstandard.get_frame_parameters(stored).has_checksum


def _interleaved(data: Chunk, planes: int) -> Chunk:
    import numpy as np

    length, longer = divmod(len(data), planes)
    view, first_short = memoryview(data), longer * (length + 1)
    short = [view[first_short + at * length :][:length] for at in range(planes - longer)]
    padded = b"".join([view[:first_short], b"\0".join([*short, b""])])
    # One call, which is faster than a copy for each plane and gives up the GIL once.
    words = np.empty(length + 1, f"<u{planes}")
    weights = np.array([256**plane for plane in range(planes)], words.dtype)
    np.einsum("pw,p->w", np.frombuffer(padded, "u1").reshape(planes, -1), weights, out=words)
    return words.view("u1").data[: len(data)]
