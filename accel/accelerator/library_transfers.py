"""Sequences that the vendor's library moves. Its own sums have no fixed order, so it adds none."""

from typing import Any

import torch
from torch import Tensor

from .. import numerics, torch_internals
from ..transfers import InBackground, Pass, Transfers

#: For a smaller part, handing it to another stream costs more than it can hide.
LEAST_BYTES = 1 << 20


class LibraryTransfers(Transfers):
    def __init__(self, of: Pass, backend: Any) -> None:
        super().__init__(of)
        self._backend = backend

    def _reduce_scatter(self, addends: Tensor, out: Tensor) -> None:
        incoming = torch.empty_like(addends)
        torch_internals.all_to_all(self._backend, incoming.view(-1), addends.view(-1))
        out.copy_(numerics.pairwise_sum(incoming.chunk(self.of.route.size)))


class OnSideStream(LibraryTransfers, InBackground):
    pass


def library_transfers(of: Pass, backend: Any) -> Transfers:
    overlaps = of.fuse and of.part_bytes >= LEAST_BYTES
    return (OnSideStream if overlaps else LibraryTransfers)(of, backend)
