"""Derives the ACCEL_QUICK_REDUCE* settings from the times that `accel bench` measured."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..base import settings

# Quick-reduce must be this much faster than the vendor's library to count as faster. Smaller
# differences are within the noise of a run.
_MARGIN = 1.05


def supported(
    rows: Sequence[Mapping[str, Any]], figure: str = "speedup"
) -> dict[str, dict[str, str]]:
    """Returns the best settings for each codec that quick-reduce ran, from a report's rows.

    `figure` is the key of the speed-up to go by. The settings turn quick-reduce off for a codec
    that was never the faster choice.
    """
    gains: dict[str, dict[int, float]] = {}
    for row in rows:
        for way in row["codecs"]:
            if way["reducer"] == "quick-reduce" and figure in way:
                gain = math.log(way[figure] / _MARGIN)
                gains.setdefault(way["codec"], {})[row["bytes"]] = gain
    return {codec: _best(codec, gains[codec], gains.get("fp", {})) for codec in gains}


def _best(codec: str, gains: dict[int, float], lossless: dict[int, float]) -> dict[str, str]:
    """Returns the settings with the best geometric mean of the speed-ups over all sizes.

    `gains` holds the logarithm of the codec's speed-up at each size, and `lossless` that of "fp".
    The range neither reaches past the measured sizes, nor includes one that would get slower.
    """
    sizes, best, found = sorted(gains), 0.0, {settings.QUICK_REDUCE: "off"}
    for first, lossy, last in itertools.combinations_with_replacement(range(len(sizes)), 3):
        used = [lossless.get(size, 0.0) for size in sizes[first:lossy]]
        used += [gains[size] for size in sizes[lossy : last + 1]]
        if min(used) > 0 and sum(used) > best:
            best = sum(used)
            found = {
                settings.QUICK_REDUCE: codec,
                settings.MIN_BYTES: str(sizes[first]),
                settings.MAX_BYTES: str(sizes[last]),
            }
            if codec != "fp":
                found[settings.LOSSY_BYTES] = str(sizes[lossy])
    return found


def lines(by_codec: Mapping[str, Mapping[str, str]], kind: str = "eager") -> list[str]:
    """Formats the result of `supported` as lines that a shell accepts."""
    if not by_codec:
        return ["# Quick-reduce did not run, so these times support no ACCEL_QUICK_REDUCE setting."]
    result = [f"# Settings that these {kind} calls support. Export one line:"]
    for codec, values in by_codec.items():
        pairs = " ".join(f"{name}={value}" for name, value in values.items())
        is_off = values[settings.QUICK_REDUCE] == "off"
        result.append(f"export {pairs}" + f"  # {codec} was not faster at any size" * is_off)
    return result
