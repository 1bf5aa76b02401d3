"""Facts about this machine."""

import os
from collections.abc import Collection


def usable_cores() -> Collection[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)
