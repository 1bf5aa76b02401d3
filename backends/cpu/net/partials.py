"""Arithmetic on partial results, for reductions between hosts.

A partial result is the reduction over some of the ranks, not yet rounded to the tensor's dtype or
divided for MEAN. Partial results are combined in the canonical order: the fixed pairwise tree over
the ranks. A block is a range of ranks that forms a subtree of it.
"""

from collections.abc import Mapping, Sequence

import torch

from accel.comm.reducer import Call
from accel.ops import ReduceOp
from accel.tensors import dtypes, numerics

from ..kernels.native import ReduceInto


class Partials:
    """Computes and combines the partial results of one collective."""

    def __init__(self, call: Call, reduce: ReduceInto) -> None:
        self._call, self._reduce = call, reduce
        self._op = ReduceOp.SUM if call.op is ReduceOp.MEAN else call.op
        # MAX and MIN return one of their operands, so they need no wider dtype.
        self._wide = dtypes.accumulator(call.dtype) if self._op is ReduceOp.SUM else call.dtype

    def dtype_for(self, block: range) -> torch.dtype:
        """Returns the dtype in which the partial result of the ranks `block` is sent.

        A single rank has added nothing, so its values keep the tensor's dtype.
        """
        return self._wide if len(block) > 1 else self._call.dtype

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Reduces `parts` into a new partial result. They must be one subtree, in rank order."""
        total = torch.empty(parts[0].numel(), dtype=self._wide, device="cpu")
        self._reduce(self._op, [self._widened(part) for part in parts], total)
        return total

    def finish(self, terms: Mapping[range, torch.Tensor], size: int, out: torch.Tensor) -> None:
        """Combines the partial results in `terms`, and writes the final values to `out`.

        `terms` is keyed by ranges of ranks, which must together cover all `size` ranks.
        """
        if len(terms) == size:
            return self._reduce(self._call.op, [terms[range(r, r + 1)] for r in range(size)], out)
        sides = [self._fold(terms, half) for half in numerics.halves(range(size))]
        if self._wide is out.dtype and self._op is self._call.op:
            return self._reduce(self._op, sides, out)
        blocks = self.join(sides).split(numerics.BLOCK), out.split(numerics.BLOCK)
        for total, part in zip(*blocks, strict=True):
            numerics.finish_into(self._call.op, total, size, part)

    def _fold(self, terms: Mapping[range, torch.Tensor], ranks: range) -> torch.Tensor:
        """Returns the partial result of `ranks`, from those of the smaller ranges in `terms`."""
        if ranks in terms:
            return terms[ranks]
        return self.join([self._fold(terms, half) for half in numerics.halves(ranks)])

    def _widened(self, values: torch.Tensor) -> torch.Tensor:
        if values.dtype is self._wide:
            return values
        wide = torch.empty(values.numel(), dtype=self._wide, device="cpu")
        blocks = values.split(numerics.BLOCK), wide.split(numerics.BLOCK)
        for narrow, part in zip(*blocks, strict=True):
            numerics.widen_into(narrow, part)
        return wide
