"""Collecting a run's curves, such as the loss at each step, without slowing the training."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from cas_manifest.errors import FormatError, IntegrityError, InvalidInputError, NotFoundError
from cas_manifest.files.blobs import Blobs
from cas_manifest.format.curves import (
    BLOCK_POINTS,
    EXTENSION,
    RESUMED,
    SEGMENTS,
    Point,
    decode_curves,
    encode_block,
)
from cas_manifest.format.runs import StoredRun
from cas_manifest.provenance.values import check_name
from cas_manifest.queries.curve_summaries import read_blob
from cas_manifest.ref import BlobRef
from cas_manifest.store.segments import Segment, SegmentWriter
from cas_manifest.store.store import Store
from cas_manifest.support.streams import ChunkStream
from cas_manifest.support.waiting import log

LARGEST_STEP = 2**62 - 1
LONGEST_NAME = 500


class Tracker:
    """The curves of one run. Each full block of points is compressed, which keeps memory small."""

    def __init__(
        self, segments: SegmentWriter, metrics: dict[str, Any], mask: Callable[[str], str]
    ) -> None:
        """Save points through `segments` while the run is open, and last values in `metrics`.

        `mask` hides the secrets in a curve's name.
        """
        self._segments = segments
        self._metrics = metrics
        self._mask = mask
        self._names: dict[str, str] = {}
        self._last_steps: dict[str, int] = {}
        self._points: list[Point] = []
        self._blocks: list[Callable[[], bytes]] = []
        self._earlier: Callable[[], bytes] | None = None
        """Returns the encoded points of the checkpoint that this run resumed from."""
        self._resumed_at = ""
        self._lock = threading.RLock()  # A signal handler may track or checkpoint too.

    def add(self, values: Mapping[str, Any], step: Any, when: int | None = None) -> None:
        """Add one point to each named curve. If any value is invalid, raise and add none.

        `when` is the time in milliseconds since 1970. It defaults to now.
        """
        if step is not None and (type(step) is not int or abs(step) > LARGEST_STEP):
            step = _as_step(step)
        numbers = [
            (
                self._names.get(name) or self._admit(name),
                value if type(value) is float else _as_number(value, f"The value of {name!r}"),
            )
            for name, value in values.items()
        ]
        with self._lock:
            when = time.time_ns() // 1_000_000 if when is None else when
            last_steps = self._last_steps
            if numbers and not last_steps:
                self._segments.add_source(self._as_segments)
            for name, number in numbers:
                last_steps[name] = at = last_steps.get(name, -1) + 1 if step is None else step
                self._points.append((name, at, when, number))
                self._metrics[name] = number
                if len(self._points) >= BLOCK_POINTS:
                    self._close_block()

    def resume(self, store: Store, checkpoint: StoredRun) -> None:
        """Continue the curves of `checkpoint`. If called with several, the latest one wins."""
        if not checkpoint.curves or (checkpoint.finished or "") <= self._resumed_at:
            return
        try:
            earlier = read_blob(store, checkpoint, checkpoint.curves, "curves", EXTENSION)
            curves = decode_curves(earlier, "the checkpoint")
        except (NotFoundError, FormatError, IntegrityError) as error:
            log.warning("The curves will lack the points from before the checkpoint. %s", error)
            earlier, curves = b"", {}
        with self._lock:
            self._resumed_at = checkpoint.finished or ""
            if not curves:
                return
            if not self._last_steps:
                self._segments.add_source(self._as_segments)
            self._earlier = lambda: earlier + RESUMED
            for name in curves.keys() - self._names.values():
                self._last_steps[name] = int(curves[name].steps[-1])
                self._metrics[name] = float(curves[name].values[-1])

    def store(self, store: Store) -> BlobRef | None:
        """Store all points so far as one blob. None if there are none."""
        if not (segments := [segment for _, segment in self._as_segments()]):
            return None
        chunks = (segment() if callable(segment) else segment for segment in segments)
        return Blobs(store).add(ChunkStream(chunks), EXTENSION)

    @property
    def names(self) -> list[str]:
        """The curves that this process has added points to."""
        return list(self._names.values())

    def _admit(self, name: str) -> str:
        check_name("A curve's name", name)
        if len(name) > LONGEST_NAME:
            raise InvalidInputError(f"A curve's name has at most {LONGEST_NAME} characters.")
        self._names[name] = masked = self._mask(name)
        return masked

    def _close_block(self) -> None:
        blocks, points = self._blocks, self._points[:]
        block = encode_block(points)
        if self._blocks is blocks:  # Or else a signal handler has closed it in the meantime.
            self._blocks, self._points = [*blocks, lambda: block], self._points[len(points) :]

    def _as_segments(self) -> Iterator[tuple[str, Segment]]:
        with self._lock:
            earlier, points = self._earlier, self._points[:]
            blocks: list[Segment] = [*self._blocks]
        if earlier:
            yield f"{SEGMENTS}{0:08}", earlier
        if points:
            blocks.append(encode_block(points))
        for number, block in enumerate(blocks, start=1):
            yield f"{SEGMENTS}{number:08}", block


def _as_number(value: Any, what: str) -> float:
    """Convert a number or a one-item tensor to a float, or raise an error that names `what`."""
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        number = value.item() if hasattr(value, "item") else value
        if hasattr(number, "__float__"):  # `float` alone would parse text.
            return float(number)
    shape = getattr(value, "shape", None)
    given = f"a {type(value).__name__} of shape {tuple(shape)}" if shape else f"{value!r:.80}"
    raise InvalidInputError(
        f"{what} must be one real number, not {given}. `log` records other values as metrics."
    )


def _as_step(step: Any) -> int:
    with suppress(InvalidInputError):
        if _as_number(step, "").is_integer() and abs(int(step)) <= LARGEST_STEP:
            return int(step)
    raise InvalidInputError(f"A step must be a whole number below 2**62, not {step!r:.80}.")
