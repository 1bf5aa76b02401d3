"""Reduces on the device in the canonical order, a fixed pairwise tree over the ranks.

This gives the same bits as on the CPU. The vendor's library only moves bytes. The arithmetic uses
plain torch operations.
"""

from collections.abc import Collection

import torch

from accel.base import c10d_internals
from accel.comm.reducer import Call, Reducer
from accel.ops import ReduceOp
from accel.tensors import dtypes, numerics

from .group_config import GroupConfig

#: A tensor is reduced in pieces of this size, which bounds the scratch memory.
PIECE_BYTES = 64 << 20
#: If all ranks' tensors together are at most this size, a single all-gather is faster than an
#: all-to-all followed by an all-gather.
GATHER_BYTES = 4 << 20
_ALIGNMENT_BYTES = 16


class OrderedReducer(Reducer):
    """Runs the reductions that the vendor's library declines, such as deterministic ones.

    In an all-reduce, each rank receives one shard of every rank's tensor, reduces those in the
    canonical order, and sends the result to all ranks. That sends as many bytes as a ring does.
    """

    name = "ordered"
    collectives = ("all_reduce", "reduce_scatter")
    #: The dtypes that the library gathers as they are. Others go as bytes.
    _gathered_dtypes: Collection[torch.dtype] = ()

    def __init__(self, config: GroupConfig) -> None:
        self._backend, self._unusable_reason = config.backend, config.unusable_reason
        self._size = config.comm.size

    def declines(self, call: Call) -> str | None:
        return self._unusable_reason

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        itemsize = call.dtype.itemsize
        unit = self._size * _ALIGNMENT_BYTES // itemsize
        piece = max(1, PIECE_BYTES // itemsize // unit) * unit
        # The first `divisible` elements split into equal, aligned shards. The rest are
        # all-gathered.
        divisible = 0 if self._gathers(out) else call.numel // unit * unit
        with torch.inference_mode():
            for start in range(0, divisible, piece):
                part = slice(start, min(start + piece, divisible))
                self._by_shards(call.op, source[part], out[part])
            if divisible < call.numel:
                self._by_gathering(call.op, source[divisible:], out[divisible:])

    def reduce_scatter(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        step = max(1, PIECE_BYTES // self._size // call.dtype.itemsize)
        with torch.inference_mode():
            shards = source.view(torch.uint8).view(self._size, out.nbytes)
            for start in range(0, out.numel(), step):
                mine = out[start : start + step]
                outgoing = shards.narrow(1, start * out.itemsize, mine.nbytes).contiguous().view(-1)
                incoming = torch.empty_like(outgoing)
                c10d_internals.all_to_all(self._backend, incoming, outgoing)
                self._reduce_rows(call.op, incoming, mine)

    def _gathers(self, tensor: torch.Tensor) -> bool:
        return self._size * tensor.nbytes <= GATHER_BYTES

    def _by_shards(self, op: ReduceOp, source: torch.Tensor, out: torch.Tensor) -> None:
        """All-reduces with an all-to-all, a local reduction of one shard, and an all-gather."""
        shards = source.new_empty(source.nbytes, dtype=torch.uint8)
        c10d_internals.all_to_all(self._backend, shards, source.view(torch.uint8))
        mine = out.new_empty(out.numel() // self._size)
        self._reduce_rows(op, shards, mine)
        c10d_internals.all_gather(self._backend, out.view(torch.uint8), mine.view(torch.uint8))

    def _by_gathering(self, op: ReduceOp, source: torch.Tensor, out: torch.Tensor) -> None:
        """All-reduces by gathering every rank's values, and reducing all of them on each rank."""
        mine = source if source.dtype in self._gathered_dtypes else source.view(torch.uint8)
        everyone = mine.new_empty(self._size * mine.numel())
        c10d_internals.all_gather(self._backend, everyone, mine)
        self._reduce_rows(op, everyone, out)

    def _reduce_rows(self, op: ReduceOp, by_rank: torch.Tensor, out: torch.Tensor) -> None:
        """Reduces `by_rank`, which holds the bytes of one row per rank, into `out`.

        Rows are combined as a pairwise tree, (r0 + r1) + (r2 + r3). Each step combines all the
        pairs of one level, so the number of kernel launches grows only with the logarithm of the
        group's size.
        """
        rows = by_rank.view(out.dtype).view(self._size, -1).to(dtypes.accumulator(out.dtype))
        # A level with an odd number of rows leaves its last row unpaired. That row covers higher
        # ranks than all the remaining rows, so it is combined later as a right operand.
        left_over = []
        while len(rows) > 1:
            if len(rows) % 2:
                left_over.append(rows[-1])
            rows = numerics.combine(op, rows[:-1:2], rows[1::2])
        total, *rest = *left_over, rows[0]
        for left in rest:
            total = numerics.combine(op, left, total)
        numerics.finish_into(op, total, self._size, out)
