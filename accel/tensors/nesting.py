"""Flattens nested lists, tuples and dicts into a list of leaves, and rebuilds them.

A leaf is any value that is not one of those containers. Dicts are traversed in sorted order of
their keys' reprs, so ranks may have inserted the keys in different orders.
"""

import copy
import itertools
import numbers
import zlib
from collections.abc import Iterator
from typing import Any

# These are tuples because torch.compile cannot always trace `isinstance` with a union.
_SEQUENCES = (list, tuple)
NESTS = (list, tuple, dict)


def leaves(data: object) -> list[Any]:
    if isinstance(data, dict):
        data = [data[key] for key in sorted(data, key=_key_repr)]
    if isinstance(data, _SEQUENCES):
        return [leaf for item in data for leaf in leaves(item)]
    return [data]


def rebuild(data: Any, results: Iterator[Any]) -> Any:
    """Returns a copy of `data` with each leaf replaced by the next item of `results`."""
    if isinstance(data, dict):
        values = {key: rebuild(data[key], results) for key in sorted(data, key=_key_repr)}
        # Copy a dict subclass to keep its other state, such as a defaultdict's factory.
        rebuilt = {} if type(data) is dict else copy.copy(data)
        for key in data:
            rebuilt[key] = values[key]
        return rebuilt
    if not isinstance(data, _SEQUENCES):
        return next(results)
    items = [rebuild(item, results) for item in data]
    return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)


def outline(data: object) -> str:
    """Describes the structure of `data` for ranks to compare, such as "{'a': [_, _]}".

    Each leaf appears as an underscore. Lists and tuples look the same.
    """
    if isinstance(data, dict):
        items = [f"{_key_repr(key)}: {outline(data[key])}" for key in sorted(data, key=_key_repr)]
        return "{" + ", ".join(items) + "}"
    if isinstance(data, _SEQUENCES):
        return "[" + ", ".join([outline(item) for item in data]) + "]"
    return "_"


def digests(description: str) -> Iterator[int]:
    """Returns an endless series of nonzero 32-bit checksums of `description`.

    Reducing nested data may take several collectives. Each carries the next checksum, so ranks
    notice if their data differs or if they are at different steps.
    """
    whole = zlib.crc32(description.encode(errors="replace"))
    return (zlib.crc32(b"%d" % index, whole) | 1 for index in itertools.count())


def _key_repr(key: object) -> str:
    """Returns a repr that is the same for equal keys, such as 1, 1.0 and numpy.int64(1)."""
    if type(key) is str or type(key) is int:
        return repr(key)
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, numbers.Integral):
        return repr(int(key))
    if isinstance(key, float):
        return repr(int(key) if key.is_integer() else float(key))
    if isinstance(key, tuple):
        return "(" + ", ".join([_key_repr(part) for part in key]) + ")"
    return repr(key)
