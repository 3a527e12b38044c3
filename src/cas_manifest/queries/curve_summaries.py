"""Reading one stored run's curves, and summing each up in a line for `show` and `diff`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from cas_manifest.errors import FormatError
from cas_manifest.files.blobs import Blobs
from cas_manifest.format.curves import EXTENSION, Curve, decode_curves
from cas_manifest.format.manifest import ABSENT, ref_target
from cas_manifest.format.runs import StoredRun
from cas_manifest.ref import BlobRef
from cas_manifest.store.journal import unnoted
from cas_manifest.store.store import Store
from cas_manifest.support.text import counted, spell

Curves = Mapping[str, Curve]
_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 20


@unnoted()
def curves_of(store: Store, run: StoredRun) -> Curves:
    """Return a stored run's curves: the values that it tracked over time, such as its loss.

    Raise if the blob that holds them is absent or damaged.
    """
    if not run.curves:
        return {}
    data = read_blob(store, run, run.curves, "curves", EXTENSION)
    return decode_curves(data, f"the run of {run.step!r}")


def read_blob(
    store: Store, run: StoredRun, ref: dict[str, Any], what: str, extension: str
) -> bytes:
    """Read the blob that a field of `run` refers to, if any. `what` names it in an error."""
    if not ref:
        return b""
    blob, size = ref_target(ref, store.layout.digest_length), ref.get("blob_size")
    if not blob or type(size) is not int:
        raise FormatError(f"No blob is named for the {what} of the run of {run.step!r}.")
    return Blobs(store).read(BlobRef(blob, size), extension)


def summary_of(curve: Curve) -> dict[str, Any]:
    """Return the JSON that describes a curve. `min` and `max` are those of its finite values."""
    import numpy as np

    finite = curve.values[np.isfinite(curve.values)]
    return {
        "points": len(curve.steps),
        "first_step": int(curve.steps[0]),
        "last_step": int(curve.steps[-1]),
        "first": float(curve.values[0]),
        "last": float(curve.values[-1]),
        "min": float(finite.min()) if len(finite) else None,
        "max": float(finite.max()) if len(finite) else None,
        "not_finite": len(curve.steps) - len(finite),
        "sparkline": _sparkline(curve),
    }


def summary_row(name: str, summary: Mapping[str, Any]) -> tuple[str, ...]:
    values = (spell(summary[key]) for key in ("first", "last", "min", "max"))
    points = counted(summary["points"], "point")
    points += f", {summary['not_finite']:,} not finite" * bool(summary["not_finite"])
    steps = f"{summary['first_step']} to {summary['last_step']} ({points})"
    return name, summary["sparkline"], *("" if text == "None" else text for text in values), steps


def _sparkline(curve: Curve) -> str:
    """Draw a curve as text such as `▇▄▂▁`. A `!` marks a stretch with a NaN or an infinity.

    A bar shows the value that is furthest from those around it, since a mean would hide a spike.
    """
    import numpy as np

    # They are halved, or the difference of two huge values would overflow.
    shares = np.array_split(curve.values / 2, min(len(curve.values), _MOST_BARS))
    heights = []
    for at, share in enumerate(shares):
        around = np.concatenate(shares[max(at - 1, 0) : at + 2])
        if np.isfinite(share).all():
            usual = np.median(around[np.isfinite(around)])
            heights.append(float(share[np.abs(share - usual).argmax()]))
        else:
            heights.append(math.nan)
    finite = [height for height in heights if not math.isnan(height)] or [0.0]
    low, span = min(finite), max(finite) - min(finite)
    return "".join(
        "!" if math.isnan(height) else _BARS[round((height - low) / span * 7) if span else 3]
        for height in heights
    )


def unequal_curves(a: Curves, b: Curves) -> Iterator[tuple[str, Any, Any]]:
    """Yield (name, summary in `a`, summary in `b`) for each curve whose points differ.

    If both runs have the curve, `differs_from` is the step of the first point that differs.
    """
    import numpy as np

    for name in {**a, **b}:
        if not (name in a and name in b):
            sides = [summary_of(side[name]) if name in side else ABSENT for side in (a, b)]
            yield name, sides[0], sides[1]
            continue
        pair = a[name], b[name]
        shared = min(len(curve.steps) for curve in pair)
        is_equal = pair[0].steps[:shared] == pair[1].steps[:shared]
        left, right = (curve.values[:shared] for curve in pair)
        is_equal &= (left == right) | (np.isnan(left) & np.isnan(right))
        at = shared if is_equal.all() else int(is_equal.argmin())
        if steps := [int(curve.steps[at]) for curve in pair if at < len(curve.steps)]:
            since = {"differs_from": min(steps)}
            yield name, summary_of(pair[0]) | since, summary_of(pair[1]) | since
