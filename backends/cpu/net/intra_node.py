"""The memory that one host's ranks share, in a group that spans hosts."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from accel.comm.faults import Fault
from accel.errors import AccelError

from .. import _native
from ..gloo.link import Failed, Link
from ..kernels import native
from ..shm.segment import Segment

_CACHE_LINE = 64


@dataclass(frozen=True)
class _Watcher:
    """Only reports what it sees. The link's roll call, which reaches every host, is the judge."""

    segment: Segment
    link: Link
    #: The host's ranks. The channel and the segment know them by their place here.
    ranks: Sequence[int]
    other_processes: Sequence[int]

    def tick(self, channel: _native.Channel, seconds_waited: float) -> None:
        gone = [index for index in self.other_processes if not self.segment.is_held_by(index)]
        # Asked second: a rank that leaves once this barrier is complete has done no harm.
        if absent := channel.absent():
            if gone:
                raise Failed(Fault.LOST, self.ranks[gone[0]])
            self.link.check_progress(self.ranks[absent[0]], seconds_waited)

    def raise_mismatch(self, channel: _native.Channel) -> None:
        raise AssertionError("a bare barrier compares nothing")

    def raise_fault(self, channel: _native.Channel) -> None:
        first = self.ranks[channel.failure()[1][0]]
        raise Failed(Fault.INTERRUPTED if first == self.link.members.rank else None, first)


class IntraNodeBuffer:
    """Each rank writes to its `outbox`, all `barrier`, and each reads what the others wrote."""

    def __init__(
        self,
        segment: Segment,
        link: Link,
        ranks: Sequence[int],
        other_processes: Sequence[int],
        nbytes: int,
        crowded: bool,
        instruction_set: str,
    ) -> None:
        """An outbox has at least `nbytes`. Raises OSError if the memory cannot be had."""
        self._me, size = link.members.rank, len(ranks)
        index, chunk_bytes = ranks.index(self._me), nbytes + size * _CACHE_LINE
        chunks = chunk_bytes, chunk_bytes
        address = segment.map(_native.segment_bytes(size, chunks), index)
        self._channel = _native.Channel(
            address, index, size, chunks, crowded, instruction_set,
            native.torch_table(instruction_set), _Watcher(segment, link, ranks, other_processes),
            Fault.INTERRUPTED,
        )  # fmt: skip
        self._slots = [
            {rank: _view(segment, *self._channel.slot(i, step)) for i, rank in enumerate(ranks)}
            for step in range(2)
        ]

    def outbox(self) -> torch.Tensor:
        return self._slots_at(self._channel.steps() + 1)[self._me]

    def barrier(self) -> dict[int, torch.Tensor]:
        """Every rank's outbox, as bytes. They may be read until the next meeting."""
        self._channel.barrier()
        return self._slots_at(self._channel.steps())

    def close(self) -> None:
        self._slots = []
        self._channel.close()

    def _slots_at(self, step: int) -> dict[int, torch.Tensor]:
        if not (slots := self._slots):
            raise AccelError("this group was destroyed")
        return slots[step % 2]


def _view(segment: Segment, address: int, nbytes: int) -> torch.Tensor:
    memory = (ctypes.c_char * nbytes).from_address(address)
    memory.segment = segment  # type: ignore[attr-defined]  # stays mapped while a call reads it
    return torch.frombuffer(memory, dtype=torch.uint8)
