"""Parses ASCEND_RT_VISIBLE_DEVICES (the mask) by the same rules as torch_npu."""

import itertools
import os
import re

from accel.problem import Problem

VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"


def numbers() -> list[int]:
    """Returns the device numbers in the mask, or an empty list if the variable is unset.

    Parsing stops at the first character that is not a digit or a single comma.
    """
    listed = re.match(r"[0-9]+(,[0-9]+)*", os.environ.get(VARIABLE, ""))
    return [int(entry) for entry in listed[0].split(",")] if listed else []


def problem() -> Problem | None:
    """Returns a fatal Problem if the mask's numbers are not in ascending order, or else None.

    With such a mask the runtime finds no device. The Problem is fatal so that the job does not
    silently fall back to the CPU.
    """
    listed = numbers()
    if all(first < second for first, second in itertools.pairwise(listed)):
        return None
    return Problem(
        f"{VARIABLE}={os.environ[VARIABLE]!r} is not valid: it must list ascending numbers",
        f"Set it to {','.join(map(str, sorted(set(listed))))}.",
        fatal=True,
    )
