"""Lists and tuples of values, taken apart and put together again."""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any


def leaves(data: object) -> list[Any]:
    if isinstance(data, list | tuple):
        return [leaf for item in data for leaf in leaves(item)]
    return [data]


def rebuild(data: Any, results: Iterator[Any]) -> Any:
    """`data`'s structure around `results`."""
    if not isinstance(data, list | tuple):
        return next(results)
    items = [rebuild(item, results) for item in data]
    return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)


def digests(data: object, kinds: str) -> Iterator[int]:
    """A 32-bit digest for each exchange, of the structure and of `kinds`, a letter per leaf.

    Zero for a lone leaf.
    """
    if not isinstance(data, list | tuple):
        return itertools.repeat(0)
    whole = zlib.crc32((_outline(data) + kinds).encode())
    return (zlib.crc32(b"%d" % index, whole) | 1 for index in itertools.count())


def _outline(data: object) -> str:
    return f"[{''.join(map(_outline, data))}]" if isinstance(data, list | tuple) else "."
