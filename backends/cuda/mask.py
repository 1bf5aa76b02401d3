"""CUDA_VISIBLE_DEVICES, as the driver reads it."""

import re
from collections.abc import Sequence

VARIABLE = "CUDA_VISIBLE_DEVICES"

_NUMBER = re.compile(r"\s*([+-]?[0-9]+)")
_UUID = re.compile(r"(?:GPU|MIG)-(.*)", re.DOTALL)


def select(mask: str | None, uuids: Sequence[str]) -> list[int]:
    """The positions in `uuids` that `mask` leaves visible, in its order.

    Entries are all numbers or all UUIDs. The first that names no GPU ends the list, and naming one
    twice hides them all.
    """
    if mask is None:
        return list(range(len(uuids)))
    find = _by_uuid if _UUID.match(mask) else _by_number
    chosen: list[int] = []
    for entry in mask.split(","):
        position = find(entry, uuids)
        if position is None:
            break
        if position in chosen:
            return []
        chosen.append(position)
    return chosen


def _by_number(entry: str, uuids: Sequence[str]) -> int | None:
    """Whatever follows the digits is ignored."""
    number = _NUMBER.match(entry)
    position = int(number[1]) % 2**32 if number else len(uuids)
    return position if position < len(uuids) else None


def _by_uuid(entry: str, uuids: Sequence[str]) -> int | None:
    """Any prefix that fits one GPU alone will do."""
    match = _UUID.match(entry)
    if match is None or "/" in entry:
        return None
    prefix = _digits(match[1])[:32]
    fits = [at for at, uuid in enumerate(uuids) if prefix and _digits(uuid).startswith(prefix)]
    return fits[0] if len(fits) == 1 else None


def _digits(uuid: str) -> str:
    return uuid.replace("-", "").lower()
