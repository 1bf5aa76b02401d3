"""The numeric promise, in plain torch operations. docs/numerics.md states it in words."""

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

#: torch runs an elementwise operation of up to this many elements on the calling thread. Its other
#: threads have floating-point modes of their own, which DefaultFloatMode cannot reach.
BLOCK = 32768

# The one NaN of each dtype, as a signed integer. The C++ kernels write the same.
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
    """The two children of a node of the canonical tree."""
    half = 1 << (len(values) - 1).bit_length() - 1
    return cast(Sliceable, values[:half]), cast(Sliceable, values[half:])


def pairwise(values: Sequence[T], join: Callable[[T, T], T]) -> T:
    """Combines `values` in the canonical order: neighbours first, an odd one carried up."""
    if len(values) == 1:
        return values[0]
    left, right = halves(values)
    return join(pairwise(left, join), pairwise(right, join))


def combine(op: ReduceOp, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Joins two partial results, which are in their accumulator dtype."""
    dtype = left.dtype
    if op is ReduceOp.SUM or op is ReduceOp.MEAN:
        if dtype.is_signed:
            return left + right
        # torch has next to no arithmetic on wide unsigned integers.
        return (_as_signed(left) + _as_signed(right)).view(dtype)

    pick = torch.maximum if op is ReduceOp.MAX else torch.minimum
    if dtype.is_floating_point:
        tie_break = operator.and_ if op is ReduceOp.MAX else operator.or_  # -0 is below +0
        tied = tie_break(_as_signed(left), _as_signed(right)).view(dtype)
        return torch.where(left == right, tied, pick(left, right))
    if dtype.is_signed:
        return pick(left, right)
    top_bit = -(1 << 8 * dtype.itemsize - 1)
    return (pick(_as_signed(left) ^ top_bit, _as_signed(right) ^ top_bit) ^ top_bit).view(dtype)


def block_for(tensor: torch.Tensor) -> int:
    """How many of its elements one operation may take."""
    return BLOCK if tensor.is_cpu else max(1, tensor.numel())


def divisor(count: int, dividend: torch.Tensor) -> int | torch.Tensor:
    """Given a Python number, a device multiplies by its reciprocal, which is rounded."""
    if dividend.is_cpu or count.bit_count() == 1 or dividend.itemsize < 4:
        return count
    return dividend.new_full((), count)


def widen_into(values: torch.Tensor, out: torch.Tensor) -> None:
    """Makes at most BLOCK values of one rank a partial result."""
    with DefaultFloatMode(), torch.inference_mode():
        out.copy_(values)


def finish_into(op: ReduceOp, total: torch.Tensor, count: int, out: torch.Tensor) -> None:
    """Turns a block of the partial result of all `count` ranks into final values."""
    # Inference mode lets this write to any tensor, as the C++ kernels do.
    with DefaultFloatMode(), torch.inference_mode():
        if op is ReduceOp.MEAN:
            total = total / divisor(count, total)
        out.copy_(total)
        if not out.is_floating_point():
            return
        # Rounding to float8 can make a NaN of a finite value.
        rounded = out.float() if out.dtype.itemsize == 1 else total
        # Looking first spares the CPU a pass, but would make it wait for a device.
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
    """Sums tensors exactly as `all_reduce` would if each were on a rank of its own.

    The result is a new tensor. Gradients flow through it.
    """
    parts = list(tensors)
    _check_alike(parts)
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
    with torch.autocast("cpu", enabled=False):  # whose cat refuses some dtypes
        return (torch.cat(sums) if len(sums) > 1 else sums[0].clone()).view(first.shape)


def _check_alike(parts: Sequence[torch.Tensor]) -> None:
    if not parts:
        raise ValueError("pairwise_sum needs at least one tensor")
    for index, part in enumerate(parts):
        if not isinstance(part, torch.Tensor):
            raise TypeError(f"pairwise_sum takes tensors; item {index} is {type(part).__name__}")
        if part.dtype not in dtypes.ALL:
            raise TypeError(f"pairwise_sum does not support {part.dtype}")
        for aspect in ("dtype", "shape", "device"):
            expected, found = getattr(parts[0], aspect), getattr(part, aspect)
            if found != expected:
                raise ValueError(f"tensor {index} has {aspect} {found} but tensor 0 has {expected}")


def _as_signed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(dtypes.SIGNED_OF_SIZE[tensor.dtype.itemsize])
