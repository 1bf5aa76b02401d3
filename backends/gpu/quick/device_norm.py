"""An all-reduce, a residual add, an RMSNorm and its quantisation in one kernel.

A program takes a row at a time, and exchanges it as one_shot does. Every rank norms every row:
their residuals and weights need not be the same.
"""

import triton
import triton.language as tl

from . import device_math as math
from . import one_shot


@triton.jit(do_not_specialize=["rows", "rank"])
def add_rms_norm(
    source,
    residual,
    weight,
    scale,
    out,
    total,
    rows,
    width,
    eps,
    buffers,
    watch,
    rank,
    ROUNDS_FIRST: tl.constexpr,
    MOST: tl.constexpr,
    WORDS: tl.constexpr,
    CELL: tl.constexpr,
    TARGET: tl.constexpr,
):
    """A row has up to WORDS words of four bytes. With a scale, `out` saturates at MOST."""
    SIZE: tl.constexpr = len(buffers)
    dtype: tl.constexpr = source.dtype.element_ty
    PER_WORD: tl.constexpr = 32 // dtype.primitive_bitwidth
    region = tl.program_id(0) * (one_shot.CONTROL_BYTES + 2 * SIZE * CELL)
    at = tl.arange(0, WORDS) * PER_WORD
    call, failed = one_shot.state(buffers, region)
    weights = one_shot.unpack(one_shot.load_word(weight, at, width), dtype)
    if scale is not None:
        divisor = tl.load(scale)

    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        start = row * width
        word = one_shot.load_word(source + start, at, width)
        if residual is not None:
            addends = one_shot.unpack(one_shot.load_word(residual + start, at, width), dtype)
        call += 1
        first, second, failed = one_shot.exchange(
            word, buffers, region, call, failed, watch, rank, 0, CELL, dtype, False, TARGET
        )
        values, squares = (), tl.zeros((WORDS,), tl.float32)
        for column in tl.static_range(PER_WORD):
            value = math.narrowed(second if column else first, dtype, TARGET)
            if residual is not None:
                value = math.narrowed(value.to(tl.float32) + addends[column], dtype, TARGET)
            tl.store(total + start + at + column, value, at + column < width)
            values += (value.to(tl.float32),)
            squares += values[column] * values[column]

        factor = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(squares), width * 1.0) + eps))
        for column in tl.static_range(PER_WORD):
            normed = values[column] * factor
            if ROUNDS_FIRST:
                normed = normed.to(dtype).to(tl.float32)
            result = math.narrowed(normed * weights[column], dtype, TARGET)
            if scale is not None:
                result = _saturated(tl.div_rn(result.to(tl.float32), divisor), MOST)
            tl.store(out + start + at + column, result, at + column < width)


@triton.jit
def _saturated(values, MOST: tl.constexpr):
    """A NaN stays."""
    return tl.where(values > MOST, MOST, tl.where(values < -MOST, -MOST, values))
