"""Tells the diagnosis of stalls how far each HCCL group has come.

It reads only the counters of torch_npu's flight recorder. The entries name no operation, and
reading them would query the freed events of captured calls.
"""

import collections
import os
from collections.abc import Iterator

from accel.base import c10d_records

from .hccl import NAME

#: torch_npu looks for finished calls only once a second.
LAG_SECONDS = 1.25


def enable() -> None:
    """Turns the recorder on. torch_npu reads this variable at HCCL's first call."""
    os.environ.setdefault("TORCH_HCCL_TRACE_BUFFER_SIZE", "1")


def progress() -> Iterator[tuple[str, int, int | None]]:
    """Yields each group's name, its last call entered, and its last call completed.

    The last is None if the recorder does not say, as while the group connects.
    """
    names, completed = collections.defaultdict(list), collections.defaultdict(list)
    for name, entered in c10d_records.sequence_numbers("npu", NAME):
        names[entered].append(name)
    for last, done in c10d_records.packages_progress("torch_npu", NAME):
        completed[last].append(max(done, 0))
    # The counters do not name their group. So the groups with one number of calls are paired with
    # the counters at that number, as both are in the order of creation.
    for entered, alike in names.items():
        is_paired = len(completed[entered]) == len(alike)
        for at, name in enumerate(alike):
            yield name, entered, completed[entered][at] if is_paired else None
