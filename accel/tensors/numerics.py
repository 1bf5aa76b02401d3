"""Implements reductions that give the same bits on every rank and run, in plain torch.

The bits are reproducible because of three rules, which docs/numerics.md states in full:

- Ranks are combined in the canonical order: a binary tree that pairs neighbours, such as ((x0 + x1)
  + (x2 + x3)) + x4 for five ranks.
- A partial result, which covers only some of the ranks, stays in the accumulator dtype: float32 for
  narrower floats. Only the final result is rounded to the tensor's dtype.
- Arithmetic uses the default floating-point mode, and each dtype has one bit pattern for NaN.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

import torch

from ..ops import ReduceOp
from . import dtypes
from .float_mode import DefaultFloatMode

T = TypeVar("T")
Sliceable = TypeVar("Sliceable", bound=Sequence[object])

#: The most elements per CPU operation. torch splits larger operations over its worker threads,
#: whose floating-point modes DefaultFloatMode cannot set.
BLOCK = 32768

# The bits of every NaN in a result, by dtype, as a signed integer. The C++ kernels use the same.
_NAN_BITS = {
    torch.float64: 0x7FF8 << 48,
    torch.float32: 0x7FC0 << 16,
    torch.bfloat16: 0x7FC0,
    torch.float16: 0x7E00,
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7F,
    torch.float8_e4m3fnuz: -0x80,
    torch.float8_e5m2fnuz: -0x80,
}


def halves(values: Sliceable) -> tuple[Sliceable, Sliceable]:
    """Splits two or more `values` into the left and right subtrees of the canonical order.

    The left length is the largest power of two that is less than `len(values)`.
    """
    half = 1 << (len(values) - 1).bit_length() - 1
    return cast(Sliceable, values[:half]), cast(Sliceable, values[half:])


def pairwise(values: Sequence[T], join: Callable[[T, T], T]) -> T:
    """Combines `values` with `join` in the canonical order.

    Each level of the tree joins neighbouring pairs. A value left over moves up a level unchanged.
    """
    if len(values) == 1:
        return values[0]
    left, right = halves(values)
    return join(pairwise(left, join), pairwise(right, join))


def combine(op: ReduceOp, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Applies `op` to two partial results in the accumulator dtype. MEAN only adds here."""
    dtype = left.dtype
    if op is ReduceOp.SUM or op is ReduceOp.MEAN:
        if dtype.is_signed:
            return left + right
        # torch lacks most arithmetic for uint16 and wider. Signed addition gives the same bits.
        return (_as_signed(left) + _as_signed(right)).view(dtype)

    pick = torch.maximum if op is ReduceOp.MAX else torch.minimum
    if dtype.is_floating_point:
        tie_break = operator.and_ if op is ReduceOp.MAX else operator.or_  # -0 is below +0
        tied = tie_break(_as_signed(left), _as_signed(right)).view(dtype)
        return torch.where(left == right, tied, pick(left, right))
    if dtype.is_signed:
        return pick(left, right)
    # Flipping the top bit makes a signed comparison order the values as unsigned.
    top_bit = -(1 << 8 * dtype.itemsize - 1)
    return (pick(_as_signed(left) ^ top_bit, _as_signed(right) ^ top_bit) ^ top_bit).view(dtype)


def block_for(tensor: torch.Tensor) -> int:
    """Returns how many elements to process per operation: BLOCK on the CPU, otherwise all."""
    return BLOCK if tensor.is_cpu else max(1, tensor.numel())


def divisor(count: int, dividend: torch.Tensor) -> int | torch.Tensor:
    """Returns `count` in the form to divide `dividend` by, for a correctly rounded mean.

    Accelerators divide by a Python number by multiplying with its rounded reciprocal, which can
    change the last bit. Dividing by a tensor is a true division.
    """
    if dividend.is_cpu or count.bit_count() == 1 or dividend.itemsize < 4:
        return count
    return dividend.new_full((), count)


def widen_into(values: torch.Tensor, out: torch.Tensor) -> None:
    """Copies at most BLOCK of one rank's values into `out`, which has the accumulator dtype."""
    with DefaultFloatMode(), torch.inference_mode():
        out.copy_(values)


def finish_into(op: ReduceOp, total: torch.Tensor, count: int, out: torch.Tensor) -> None:
    """Writes the final result to `out`, given `total`, the partial result of all `count` ranks.

    Divides for MEAN, rounds to the dtype of `out`, and gives every NaN the same bits. Pass at most
    `block_for(out)` elements.
    """
    # Inference mode allows writing to any tensor, even an inference tensor, as the C++ kernels can.
    with DefaultFloatMode(), torch.inference_mode():
        if op is ReduceOp.MEAN:
            total = total / divisor(count, total)
        out.copy_(total)
        if not out.is_floating_point():
            return
        # Rounding to float8 can turn a finite value into NaN.
        rounded = out.float() if out.dtype.itemsize == 1 else total
        # On the CPU, checking for NaN first usually saves a pass. On a device it would synchronise.
        if not out.is_cpu or math.isnan(rounded.max()):
            _as_signed(out).masked_fill_(rounded.isnan(), _NAN_BITS[out.dtype])


def reduce_into(op: ReduceOp, parts: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Reduces flat CPU tensors, one per rank, into `out`, which may be one of them."""
    wide = dtypes.accumulator(out.dtype)
    join = functools.partial(combine, op)
    with DefaultFloatMode():
        for start in range(0, out.numel(), BLOCK):
            block = slice(start, start + BLOCK)
            total = pairwise([part[block].to(wide) for part in parts], join)
            finish_into(op, total, len(parts), out[block])


def pairwise_sum(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Sums local tensors in the order and precision that a deterministic `all_reduce` uses.

    The sum is what you would get if the i-th tensor were on rank i. The tensors must have the same
    shape, dtype and device. Returns a new tensor, through which gradients flow.
    """
    parts = list(tensors)
    check_alike(parts, "pairwise_sum")
    first = parts[0]
    if first.dtype is torch.bool:
        return pairwise(parts, torch.logical_or).clone()
    if first.is_complex():
        reals = [torch.view_as_real(part.resolve_conj()) for part in parts]
        return torch.view_as_complex(pairwise_sum(reals))

    wide = dtypes.accumulator(first.dtype)
    add = functools.partial(combine, ReduceOp.SUM)
    block = block_for(first)
    with DefaultFloatMode():
        blocks = zip(*(part.reshape(-1).split(block) for part in parts), strict=True)
        sums = [pairwise([x.to(wide) for x in xs], add).to(first.dtype) for xs in blocks]
    with torch.autocast("cpu", enabled=False):  # under autocast, cat rejects some dtypes
        return (torch.cat(sums) if len(sums) > 1 else sums[0].clone()).view(first.shape)


def check_alike(parts: Sequence[torch.Tensor], name: str) -> None:
    if not parts:
        raise ValueError(f"{name} needs at least one tensor")
    for index, part in enumerate(parts):
        if not isinstance(part, torch.Tensor):
            raise TypeError(f"{name} takes tensors; item {index} is {type(part).__name__}")
        if part.dtype not in dtypes.ALL:
            raise TypeError(f"{name} does not support {part.dtype}")
        for aspect in ("dtype", "shape", "device"):
            expected, found = getattr(parts[0], aspect), getattr(part, aspect)
            if found != expected:
                raise ValueError(f"tensor {index} has {aspect} {found} but tensor 0 has {expected}")


def _as_signed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(dtypes.SIGNED_OF_SIZE[tensor.dtype.itemsize])
