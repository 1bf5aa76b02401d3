"""ASCEND_RT_VISIBLE_DEVICES, as torch_npu reads it."""

import itertools
import os
import re

from accel.problem import Problem

VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"


def numbers() -> list[int] | None:
    """None if it is unset. Anything but digits and single commas ends the list."""
    if VARIABLE not in os.environ:
        return None
    listed = re.match(r"[0-9]+(,[0-9]+)*", os.environ[VARIABLE])
    return [int(entry) for entry in listed[0].split(",")] if listed else []


def problem() -> Problem | None:
    """The runtime would find no device, and a job would quietly move to the CPU."""
    listed = numbers() or []
    if all(first < second for first, second in itertools.pairwise(listed)):
        return None
    return Problem(
        f"{VARIABLE}={os.environ[VARIABLE]!r} is not valid: it must list ascending numbers",
        f"Set it to {','.join(map(str, sorted(set(listed))))}.",
        fatal=True,
    )
