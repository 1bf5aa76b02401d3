"""Triton functions that encode NVFP4. They give the bytes of accel/tensors/nvfp4.py."""

import triton
import triton.language as tl

from accel.tensors import nvfp4

from . import device_math as math

BLOCK = tl.constexpr(nvfp4.BLOCK)


@triton.jit
def block_scale(magnitudes, scale, AXIS: tl.constexpr):
    """Returns the codes of the blocks' scales, and the factors for the blocks' values.

    Each block lies along AXIS of `magnitudes`. The factor of a block that holds NaN is NaN.
    """
    scale = math.greatest(scale, 2.0**-100)
    largest = tl.reduce(magnitudes, AXIS, math.greatest)
    wanted = _divide(_divide(largest, tl.full((), 6.0, tl.float32)), scale)
    bits = tl.minimum(tl.maximum(wanted, 2.0**-6), 448.0).to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    factor = _divide(tl.div_rn(1.0, scale), (rounded << 20).to(tl.float32, bitcast=True))
    is_nan = wanted != wanted
    code = tl.where(is_nan, 0x7F, rounded - (127 - 7 << 3))
    return code.to(tl.uint8), tl.where(is_nan, wanted, factor)


@triton.jit
def code(values, factor):
    """Returns the e2m1 codes of `values * factor`, as int32. A tie goes to the even code."""
    size = tl.abs(values * factor)
    # Adding this power of two rounds to the spacing of e2m1 at `size`: 0.5, 1 or 2.
    rounder = tl.where(size < 2.0, 2.0**22, tl.where(size < 4.0, 2.0**23, 2.0**24))
    steps = (tl.minimum(size, 6.0) + rounder).to(tl.int32, bitcast=True) & 7
    magnitude = steps + tl.where(size < 2.0, 0, tl.where(size < 4.0, 2, 4))
    sign = values.to(tl.int32, bitcast=True) >> 28 & 8
    return tl.where(factor != factor, 0, magnitude | sign)


@triton.jit
def store(values, scale, packed, block_scales, starts, is_real):
    """Encodes the rows of `values`. `starts` and `is_real` are columns, with an entry per row.

    `starts` is the index of each row's first value in the whole tensor, a multiple of BLOCK.
    """
    ROWS: tl.constexpr = values.shape[0]
    BLOCKS: tl.constexpr = values.shape[1] // BLOCK
    blocks = tl.reshape(values.to(tl.float32), (ROWS, BLOCKS, BLOCK))
    scale_codes, factors = block_scale(tl.abs(blocks), scale, 2)
    pairs = tl.reshape(code(blocks, factors[:, :, None]), (ROWS, BLOCKS * BLOCK // 2, 2))
    low, high = tl.split(pairs)
    columns = tl.arange(0, BLOCKS * BLOCK // 2)[None, :]
    tl.store(
        packed + starts // 2 + columns,
        (low | high << 4).to(tl.uint8),
        is_real,
    )
    tl.store(block_scales + starts // BLOCK + tl.arange(0, BLOCKS)[None, :], scale_codes, is_real)


@triton.jit
def _divide(dividend, divisor):
    dividend, divisor = tl.broadcast(dividend, divisor)
    return tl.div_rn(dividend, divisor)
