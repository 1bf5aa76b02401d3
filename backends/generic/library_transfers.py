"""Moves the data of sequence-parallel matmuls with the vendor's library.

The library's own sums have no fixed order, so it only moves bytes, and `OrderedReducer` adds them.
"""

from torch import Tensor

from accel.comm.transfers import InBackground, SequenceSpec, Transfers

from .ordered import OrderedReducer

#: The smallest per-rank part of a sequence that is sent on a side stream. Below it, switching
#: streams costs more time than the overlap saves.
MIN_BYTES = 1 << 20


class LibraryTransfers(Transfers):
    """Runs the transfers on the caller's stream, without overlapping the matmuls."""

    def __init__(self, spec: SequenceSpec, ordered: OrderedReducer) -> None:
        super().__init__(spec)
        self._ordered = ordered

    def _reduce_scatter(self, addends: Tensor, out: Tensor) -> None:
        self._ordered.reduce_scatter(self._sums.call_for(addends), addends.view(-1), out.view(-1))


class OnSideStream(LibraryTransfers, InBackground):
    """Runs the transfers on a side stream, so that they overlap the matmuls."""


def library_transfers(spec: SequenceSpec, ordered: OrderedReducer) -> Transfers:
    overlaps = spec.fuse and spec.part_bytes >= MIN_BYTES
    return (OnSideStream if overlaps else LibraryTransfers)(spec, ordered)
