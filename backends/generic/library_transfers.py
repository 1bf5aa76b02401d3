"""Sequences that the vendor's library moves. Its own sums have no fixed order, so it adds none."""

from torch import Tensor

from accel.comm.transfers import InBackground, SequenceSpec, Transfers

from .ordered import OrderedReducer

#: For a smaller part, handing it to another stream costs more than it can hide.
LEAST_BYTES = 1 << 20


class LibraryTransfers(Transfers):
    def __init__(self, spec: SequenceSpec, ordered: OrderedReducer) -> None:
        super().__init__(spec)
        self._ordered = ordered

    def _reduce_scatter(self, addends: Tensor, out: Tensor) -> None:
        self._ordered.reduce_scatter(self._sums.call_for(addends), addends.view(-1), out.view(-1))


class OnSideStream(LibraryTransfers, InBackground):
    pass


def library_transfers(spec: SequenceSpec, ordered: OrderedReducer) -> Transfers:
    overlaps = spec.fuse and spec.part_bytes >= LEAST_BYTES
    return (OnSideStream if overlaps else LibraryTransfers)(spec, ordered)
