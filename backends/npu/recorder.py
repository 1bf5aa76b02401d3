"""Tells the diagnosis of stalls how far each HCCL group has come.

It reads only the counters of torch_npu's flight recorder. The entries name no operation, and
reading them would query the freed events of captured calls.
"""

import collections
import functools
import os
import weakref
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch.distributed import ProcessGroup

from accel.base import c10d_records
from accel.base.c10d_records import Progress

from .hccl import NAME

_PACKAGE = "torch_npu"
# A pending call is looked for among this many of its group's latest batches.
_KEPT_BATCHES = 4096


class _Batch(NamedTuple):
    """A `batch_isend_irecv` that took a sequence number, as before CANN 9.

    Only the ranks that call it count it, so it must not count among the group's collectives.
    """

    sequence_number: int
    #: How many batches the group has had, with this one.
    total: int
    peers: list[int]


_batches: "weakref.WeakKeyDictionary[ProcessGroup, collections.deque[_Batch]]"
_batches = weakref.WeakKeyDictionary()


class Reader:
    library = NAME
    #: torch_npu looks for finished calls only once a second.
    lag_seconds = 1.25

    def __init__(self) -> None:
        # torch_npu reads this at HCCL's first call.
        os.environ.setdefault("TORCH_HCCL_TRACE_BUFFER_SIZE", "1")
        _wrap_batches()
        #: The (id, last call) of counters that no group matches, such as a destroyed group's.
        self._unmatched: set[tuple[int, int]] = set()

    def progress(self, blocked: Collection[int]) -> Iterator[Progress]:
        """`blocked` has the ids of the groups in whose collectives a thread is blocked."""
        for group, name, entered, completed in self._counters():
            if completed is None:
                # HCCL blocks the host while it connects, and counts the call only afterwards.
                completed = max(entered - (id(group) in blocked), 0)
            batches = list(_batches.get(group, ()))
            reached, pending = _collectives_until(entered, batches), completed + 1
            if pending > entered:
                yield Progress(name, reached)
            elif peers := next((b.peers for b in batches if b.sequence_number == pending), None):
                yield Progress(name, reached, pending, 0, peers)
            else:
                yield Progress(name, reached, pending, _collectives_until(pending, batches))

    def _counters(self) -> Iterator[tuple[ProcessGroup, str, int, int | None]]:
        """Yields each group, its name, and its last call entered and, if known, completed."""
        counters = c10d_records.vendor_progress(_PACKAGE, NAME)
        groups, completed = collections.defaultdict(list), collections.defaultdict(list)
        for group, name, entered in c10d_records.sequence_numbers("npu", NAME):
            groups[entered].append((group, name))
        current = {(key, last) for key, last, _ in counters}
        self._unmatched = {
            each for each in current if each[1] not in groups or each in self._unmatched
        }
        for key, last, done in counters:
            if (key, last) not in self._unmatched:
                completed[last].append(max(done, 0))
        # The counters do not name their group. So the groups with one number of calls are paired
        # with the counters at that number, as both are in the order of creation.
        for entered, alike in groups.items():
            is_paired = len(completed[entered]) == len(alike)
            for at, (group, name) in enumerate(alike):
                yield group, name, entered, completed[entered][at] if is_paired else None


def _collectives_until(number: int, batches: list[_Batch]) -> int:
    """Returns how many of the calls up to the sequence number `number` were not batches."""
    return number - next((b.total for b in reversed(batches) if b.sequence_number <= number), 0)


@functools.cache
def _wrap_batches() -> None:
    kind = getattr(c10d_records.bindings_of(_PACKAGE), "ProcessGroupHCCL", None)
    if kind is None:
        return
    original = kind.batch_isend_irecv

    def batch_isend_irecv(backend: Any, ops: Any, tensors: Any, peers: list[int]) -> Any:
        own_name = backend.options.group_id
        for group, name, entered in c10d_records.sequence_numbers("npu", NAME):
            if name == own_name:
                batches = _batches.setdefault(group, collections.deque(maxlen=_KEPT_BATCHES))
                batches.append(_Batch(entered + 1, batches[-1].total + 1 if batches else 1, peers))
                break
        return original(backend, ops, tensors, peers)

    kind.batch_isend_irecv = batch_isend_irecv
