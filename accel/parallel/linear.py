"""Tensor-parallel linear layers whose bits do not depend on the number of ranks.

The layer's split dimension is cut into a fixed number of blocks, whatever the group's size. Each
block's product is computed alone, and sums over blocks follow the canonical order.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.torch_internals import never_traced
from ..collectives import subtrees
from ..comm.communicator import Communicator, communicator_for
from ..comm.general_path import report_bad_call
from ..platforms import registry
from ..tensors import arguments, dtypes, float_mode
from ..tensors.blocks import MOST_TERMS
from ..tensors.flat import fresh
from ..tensors.subtrees import Subtrees

_CASTABLE = torch.float16, torch.bfloat16, torch.float32
_MOST_BLOCKS = 4096
_COLUMN, _ROW = 0, 1


@never_traced
def column_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    blocks: int,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Returns this rank's columns of a linear layer's output, for the same `x` on every rank.

    `weight` and `bias` are this rank's rows. `blocks` is the number of equal parts into which the
    whole layer's outputs are cut, and the group's size must divide it. The backward pass sums the
    gradient of `x` over the ranks.
    """
    return _apply(_Column, _COLUMN, x, weight, bias, blocks, group)


@never_traced
def row_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    blocks: int,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Returns a linear layer's whole output on every rank. All ranks must call this.

    `x` and `weight` are this rank's columns, and `bias` is whole. `blocks` is the number of equal
    parts into which the whole layer's inputs are cut, and the group's size must divide it.
    """
    return _apply(_Row, _ROW, x, weight, bias, blocks, group)


def _apply(
    function: Any, axis: int, x: Tensor, weight: Tensor, bias: Any, blocks: int, group: Any
) -> Tensor:
    comm, operands = communicator_for(group), {"x": x, "weight": weight}
    try:
        for name, operand in (operands | ({} if bias is None else {"bias": bias})).items():
            arguments.check_operand(name, operand, "multiply")
        x, weight, *rest = arguments.as_autocast(
            [x, weight, *[bias] * (bias is not None)], _CASTABLE
        )
        _check(comm, axis, x, weight, rest, blocks)
    except Exception:
        if axis == _ROW:
            report_bad_call(comm, x, False)
        raise
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    found: Tensor = function.apply(
        comm, blocks // comm.size, rows, weight, rest[0] if rest else None
    )
    return found.view(*x.shape[:-1], len(weight))


def _check(
    comm: Communicator, axis: int, x: Tensor, weight: Tensor, bias: list[Tensor], blocks: int
) -> None:
    arguments.check_whole_number("blocks", blocks, 1, _MOST_BLOCKS)
    if x.dtype not in (*_CASTABLE, torch.float64):
        raise TypeError(f"x must be float16, bfloat16, float32 or float64, not {x.dtype}")
    for other in (weight, *bias):
        if (other.dtype, other.device) != (x.dtype, x.device):
            raise TypeError(
                f"a weight or bias is {other.dtype} on {other.device}; x is {x.dtype} on {x.device}"
            )
    if not x.ndim or weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"a weight of {tuple(weight.shape)} does not fit x of {tuple(x.shape)}")
    if bias and bias[0].shape != weight.shape[:1]:
        raise ValueError(f"a bias of {tuple(bias[0].shape)} does not fit {len(weight)} outputs")
    if blocks % comm.size:
        raise ValueError(f"the group's {comm.size} ranks must divide blocks={blocks}")
    if weight.shape[axis] % (blocks // comm.size):
        whole = f"{weight.shape[axis] * comm.size} {'inputs' if axis == _ROW else 'outputs'}"
        raise ValueError(f"blocks={blocks} must divide the whole layer's {whole}")


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, comm: Communicator, mine: int, x: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.comm, ctx.mine = comm, mine
        ctx.save_for_backward(x, weight)
        out = _side_by_side(x, _cut(weight, 0, mine).mT)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), parts = ctx.saved_tensors, _cut(gradient, 1, ctx.mine)
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[2:]
        of_x = of_weight = of_bias = None
        if wants_x:
            of_x = _summed(ctx.comm, parts, _cut(weight, 0, ctx.mine), None)
        if wants_weight:
            of_weight = torch.empty(weight.shape, dtype=x.dtype, device=x.device)
            _multiply(parts.mT, x.expand(ctx.mine, -1, -1), _cut(of_weight, 0, ctx.mine))
        if wants_bias:
            of_bias = torch.cat([fresh(part).sum(0) for part in parts])
        return None, None, of_x, of_weight, of_bias


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, comm: Communicator, mine: int, x: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.mine = mine
        ctx.save_for_backward(x, weight)
        return _summed(comm, _cut(x, 1, mine), _cut(weight, 1, mine).mT, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight, wants_bias) = (
            ctx.saved_tensors,
            ctx.needs_input_grad[2:],
        )
        of_x = _side_by_side(gradient, _cut(weight, 1, ctx.mine)) if wants_x else None
        of_weight = _side_by_side(gradient.mT, _cut(x, 1, ctx.mine)) if wants_weight else None
        return None, None, of_x, of_weight, fresh(gradient).sum(0) if wants_bias else None


def _cut(matrix: Tensor, axis: int, count: int) -> Tensor:
    """Views `matrix` as a batch of `count` blocks, cut along `axis`."""
    return torch.unflatten(matrix, axis, (count, matrix.shape[axis] // count)).movedim(axis, 0)


def _multiply(lefts: Tensor, rights: Tensor, out: Tensor) -> None:
    registry.platform_of_tensors(out.device.type)._multiply_blocks(lefts, rights, out)


def _side_by_side(left: Tensor, rights: Tensor) -> Tensor:
    """Returns the products of `left` with each of `rights`, as the columns of one matrix."""
    count, _, width = rights.shape
    out = left.new_empty(len(left), count * width)
    _multiply(left.expand(count, -1, -1), rights, _cut(out, 1, count))
    return out


def _summed(comm: Communicator, lefts: Tensor, rights: Tensor, bias: Tensor | None) -> Tensor:
    """Returns the canonical sum of all ranks' products, plus `bias`, rounded once."""
    # The matmul itself adds as many products as form a whole subtree on every rank.
    terms, shape = math.gcd(len(lefts), MOST_TERMS), (lefts.shape[1], rights.shape[2])
    mine = len(lefts) // terms
    if mine * comm.size == 1 and bias is None:
        _multiply(lefts, rights, (out := lefts.new_empty(shape))[None])
        return out
    sums = lefts.new_empty(mine, *shape, dtype=dtypes.accumulator(lefts.dtype))
    _multiply(lefts, rights, sums)
    runs = subtrees.even_runs(mine * comm.size, comm.size)
    tree = Subtrees(mine * comm.size, float_mode.add_)
    for index, part in zip(runs[comm.rank], sums.flatten(1), strict=True):
        tree.add(range(index, index + 1), part)
    total = subtrees.total(comm, runs, tree.sums, tree.sums[0]).view(shape)
    # A view would keep all the sums in memory.
    return (total if bias is None else total.add_(bias)).to(lefts.dtype, copy=True)
