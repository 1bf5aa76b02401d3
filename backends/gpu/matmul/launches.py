"""Launches the kernel in device_matmul.py."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from accel.tensors import blocks, codecs, traits

from ..common import chips
from ..common.triton_support import Launch
from ..library import device_steps
from . import device_matmul, tiles

_Multiply = Callable[[Tensor, Tensor, Tensor], None]
_prepared: traits.Decisions[_Multiply] = traits.Decisions()
# The kernel counts rows and inner values in 32 bits, a tile beyond the end included.
_LONGEST_SIDE = (1 << 31) - 1024
# On Blackwell, some drivers make faulty descriptors of smaller tensors that have gaps.
_LEAST_DESCRIBED_BYTES = 128 << 10
_thread = threading.local()


class _Operand(NamedTuple):
    """How the kernel reads an operand. See `device_matmul._load`."""

    kind: str
    strides: tuple[int, ...]
    #: Turns a tensor with the operand's traits into the kernel's argument.
    argument: Callable[[Tensor], Any]


def multiply(lefts: Tensor, rights: Tensor, out: Tensor) -> None:
    """Does what `blocks.multiply` does. A row's result does not depend on the other rows either."""
    if lefts.dtype not in codecs.DTYPES or not (lefts.numel() and rights.numel()):
        return blocks.multiply(lefts, rights, out)
    # A view that is negated, or autograd's zeros, would be misread.
    lefts, rights = (t.clone() if t.is_neg() or not t.data_ptr() else t for t in (lefts, rights))
    key = traits.of((lefts, rights, out))
    if (run := _prepared.get(key)) is None:
        run = _prepare(lefts, rights, out)
        if key is not None:
            _prepared.keep(key, run)
    if out.is_cuda and not hasattr(_thread, "has_context"):
        # The driver needs a context to make a descriptor. A thread gets it from a runtime call.
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(out.device).query()
        _thread.has_context = True
    run(lefts, rights, out)


def _prepare(lefts: Tensor, rights: Tensor, out: Tensor) -> _Multiply:
    if (side := max(*lefts.shape, *rights.shape)) > _LONGEST_SIDE:
        raise ValueError(f"a matrix may have at most {_LONGEST_SIDE} rows or columns, not {side}")
    chip, terms = chips.describe(out.device), len(lefts) // len(out)
    plan = tiles.plan_for(out.shape, lefts.shape[2], terms, lefts.dtype, chip)
    plan = plan if out.is_contiguous() else plan._replace(splits=1)
    shape = plan.splits, *out.shape[1:]
    first = out if plan.splits == 1 else out.new_empty(shape, dtype=torch.float32)
    products, operands_of = launch(lefts, rights, first, plan, chip)
    start = products.prepare()
    if plan.splits == 1:
        return lambda lefts, rights, out: start(out, *operands_of(lefts, rights))

    settings = {"SIZE": plan.splits, "EXTREMUM": False} | chips.pdl_settings(chip.supports_pdl)
    programs = -(-out.numel() // device_steps.BLOCK.value)
    add = Launch(
        device_steps.reduce_rows, programs, (first, out, out.numel(), 0), settings
    ).prepare()

    def run(lefts: Tensor, rights: Tensor, out: Tensor) -> None:
        start(sums := out.new_empty(shape, dtype=torch.float32), *operands_of(lefts, rights))
        add(sums, out)

    return run


def launch(
    lefts: Tensor, rights: Tensor, out: Tensor, plan: tiles.Plan, chip: chips.Chip
) -> tuple[Launch, Callable[[Tensor, Tensor], tuple[Any, Any]]]:
    """Returns the launch, and a function that gives its operands for other tensors like these."""
    tile, terms, is_transposed = plan.tile, len(lefts) // len(out), plan.is_transposed
    out, *pair = (out.mT, rights.mT, lefts) if is_transposed else (out, lefts, rights.mT)
    left, right = (
        _operand(matrices, rows, tile.depth, chip)
        for matrices, rows in zip(pair, (tile.rows, tile.columns), strict=True)
    )

    def operands_of(lefts: Tensor, rights: Tensor) -> tuple[Any, Any]:
        first, second = (rights, lefts) if is_transposed else (lefts, rights)
        return left.argument(first), right.argument(second)

    count, rows, columns = out.shape
    strides = out.stride(), left.strides, right.strides
    arguments = out, *operands_of(lefts, rights), *strides, rows, columns, lefts.shape[2]
    settings: dict[str, Any] = {"TERMS": terms, "RUN": plan.run}
    settings |= chips.pdl_settings(chip.supports_pdl)
    settings |= {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    settings |= {"LEFT": left.kind, "RIGHT": right.kind, "enable_fp_fusion": True}
    settings |= {"num_warps": tile.warps, "num_stages": tile.stages}
    programs = count * -(-rows // tile.rows) * -(-columns // tile.columns)
    return Launch(device_matmul.matmul, programs, arguments, settings), operands_of


def _operand(matrices: Tensor, rows: int, depth: int, chip: chips.Chip) -> _Operand:
    """Describes `matrices` to the copy engine, which is much faster, if it can read them."""
    is_transposed, is_repeated = matrices.stride(2) != 1, matrices.stride(0) == 0
    stored = matrices.mT if is_transposed else matrices
    shape, strides = [*stored.shape], [*stored.stride()]
    if is_repeated or shape[0] == 1:
        shape[0], strides[0] = 1, strides[1]
    offsets = stored.data_ptr(), *(stride * stored.itemsize for stride in strides[:2])
    is_aligned = strides[2] == 1 and all(each and each % traits.ALIGNMENT == 0 for each in offsets)
    is_small = matrices.shape[1] < rows or math.prod(shape) * 2 < _LEAST_DESCRIBED_BYTES
    if is_small or not (is_aligned and stored.itemsize == 2 and chip.is_large):
        return _Operand("pointer", matrices.stride(), lambda tensor: tensor)
    block = [1, depth, rows] if is_transposed else [1, rows, depth]
    describe = functools.partial(TensorDescriptor, shape=shape, strides=strides, block_shape=block)
    return _Operand(
        "transposed" if is_transposed else "descriptor", (int(not is_repeated),), describe
    )
