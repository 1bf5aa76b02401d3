"""Lists, tuples and dicts of values, taken apart and put together again.

A dict is walked in the order of its keys' spellings, so ranks may have filled it in any order.
"""

import copy
import itertools
import numbers
import zlib
from collections.abc import Iterator
from typing import Any

# Tuples rather than unions, which torch.compile cannot always trace.
_SEQUENCES = (list, tuple)
NESTS = (list, tuple, dict)


def leaves(data: object) -> list[Any]:
    if isinstance(data, dict):
        data = [data[key] for key in sorted(data, key=_spelling)]
    if isinstance(data, _SEQUENCES):
        return [leaf for item in data for leaf in leaves(item)]
    return [data]


def rebuild(data: Any, results: Iterator[Any]) -> Any:
    """`data`'s structure around `results`."""
    if isinstance(data, dict):
        values = {key: rebuild(data[key], results) for key in sorted(data, key=_spelling)}
        # A copy keeps the order, and whatever else a subclass has, such as a default.
        rebuilt = {} if type(data) is dict else copy.copy(data)
        for key in data:
            rebuilt[key] = values[key]
        return rebuilt
    if not isinstance(data, _SEQUENCES):
        return next(results)
    items = [rebuild(item, results) for item in data]
    return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)


def outline(data: object) -> str:
    """The structure, the same on ranks that agree on it. A leaf is an underscore."""
    if isinstance(data, dict):
        items = [f"{_spelling(key)}: {outline(data[key])}" for key in sorted(data, key=_spelling)]
        return "{" + ", ".join(items) + "}"
    if isinstance(data, _SEQUENCES):
        return "[" + ", ".join([outline(item) for item in data]) + "]"
    return "_"


def digests(description: str) -> Iterator[int]:
    """A 32-bit digest, never zero, for each exchange of the data that has this description."""
    whole = zlib.crc32(description.encode(errors="replace"))
    return (zlib.crc32(b"%d" % index, whole) | 1 for index in itertools.count())


def _spelling(key: object) -> str:
    """Alike for keys that are equal, though one rank's may be NumPy's."""
    if type(key) is str or type(key) is int:
        return repr(key)
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, numbers.Integral):
        return repr(int(key))
    if isinstance(key, float):
        return repr(int(key) if key.is_integer() else float(key))
    if isinstance(key, tuple):
        return "(" + ", ".join([_spelling(part) for part in key]) + ")"
    return repr(key)
