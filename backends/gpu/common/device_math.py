"""The arithmetic of the kernels: the numeric promise, float8, and the codecs of accel/codecs.py."""

import triton
import triton.language as tl

#: A thread holds a row of this many values, and a codec's block is as many rows.
ROW = tl.constexpr(8)
# Adding this to a small float leaves the nearest integer in the low bits, faster than a conversion.
_ROUNDER = tl.constexpr(2.0**23)
_ROUNDER_BITS = tl.constexpr(0x4B000000)
_WIDEST_SPREAD = tl.constexpr(2.0**127)
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def combine(left, right, mode, EXTREMUM: tl.constexpr):
    """For an extremum, `mode` is whether it is the maximum."""
    if EXTREMUM:
        left_bits, right_bits = _bits(left), _bits(right)
        tied = _float(tl.where(mode != 0, left_bits & right_bits, left_bits | right_bits))
        winner = tl.where(tl.where(mode != 0, left > right, left < right), left, right)
        result = tl.where(left != left, left, tl.where(left == right, tied, winner))
    else:
        result = left + right
    return result


@triton.jit
def tree(values, FIRST: tl.constexpr, COUNT: tl.constexpr, mode, EXTREMUM: tl.constexpr):
    """Reduces COUNT of the ranks' `values` from FIRST on, in the canonical order."""
    if COUNT == 1:
        total = values[FIRST]
    else:
        HALF: tl.constexpr = 4 if COUNT > 4 else 2 if COUNT > 2 else 1
        left = tree(values, FIRST, HALF, mode, EXTREMUM)
        right = tree(values, FIRST + HALF, COUNT - HALF, mode, EXTREMUM)
        total = combine(left, right, mode, EXTREMUM)
    return total


@triton.jit
def divided(total, mode, SIZE: tl.constexpr):
    """For a sum, `mode` is whether it is a mean."""
    if SIZE & (SIZE - 1) == 0:
        total *= tl.where(mode != 0, 1.0 / SIZE, 1.0)
    elif mode != 0:
        total = tl.div_rn(total, tl.full(total.shape, SIZE, tl.float32))
    return total


@triton.jit
def finished(total, mode, SIZE: tl.constexpr, EXTREMUM: tl.constexpr, dtype: tl.constexpr):
    if not EXTREMUM:
        total = divided(total, mode, SIZE)
    return _rounded(total, dtype)


@triton.jit
def narrowed(values, dtype: tl.constexpr, TARGET: tl.constexpr):
    """Ranks must agree on a NaN's payload. NVIDIA's arithmetic knows only one."""
    return values.to(dtype) if TARGET == "cuda" else _rounded(values, dtype)


@triton.jit
def float8(values, scale, MOST: tl.constexpr, dtype: tl.constexpr):
    """Divided by `scale`, and saturated at MOST. A NaN stays.

    A division for each value would take longer than moving it. A product, corrected by its exact
    remainder, rounds the same. Triton's own minus would lose the sign of a zero.
    """
    # Both move by a power of two, so that the scale is positive and nothing below overflows.
    shift = tl.where(
        tl.abs(scale) > 2.0**60, 2.0**-64, tl.where(tl.abs(scale) < 2.0**-60, 2.0**64, 1.0)
    )
    shift = tl.where(scale < 0, -shift, shift)
    scale = _least(_greatest(scale * shift, 2.0**-100), 2.0**100)
    values = _least(_greatest(values.to(tl.float32) * shift, scale * -MOST), scale * MOST)
    inverse = tl.div_rn(1.0, scale)
    rough = values * inverse
    return tl.fma(tl.fma(rough, scale, values * -1.0), inverse * -1.0, rough).to(dtype)


@triton.jit
def _rounded(total, dtype: tl.constexpr):
    """With the one NaN that the CPU writes."""
    if dtype == tl.float32:
        bits = tl.where(total != total, 0x7FC00000, _bits(total))
    else:
        nan: tl.constexpr = 0x7E00 if dtype == tl.float16 else 0x7FC0
        bits = tl.where(total != total, nan, total.to(dtype).to(tl.int16, bitcast=True))
    return bits.to(dtype, bitcast=True)


@triton.jit
def quantize(values, BITS: tl.constexpr):
    """Each value's level, as a float with _ROUNDER added, and for each row its block's header."""
    low, high = _block_range(values)
    low_bits = (_bits(low) + tl.where(low < 0, 0xFFFF, 0)) & -0x10000
    low = _float(low_bits)
    spread = high - low
    step = tl.maximum(spread * (1.0 / (2**BITS - 1)), _SMALLEST_NORMAL)
    step_bits = (_bits(step) + 0xFFFF) & -0x10000
    # The quick division is a little off, but not once it is rounded to 13 bits.
    scale = _float((_bits(1.0 / _float(step_bits)) + 0x400) & -0x800)
    levels = tl.fma(values - low[:, None], scale[:, None], _ROUNDER)
    return levels, low_bits | tl.where(spread < _WIDEST_SPREAD, step_bits >> 16, 0x7FC0)


@triton.jit
def dequantize(levels, header):
    return _on_grid(levels - _ROUNDER, header)


@triton.jit
def store_packed(cell, levels, header, BITS: tl.constexpr):
    """The first 32 bits of each row, then the rows' other bits, then the blocks' headers."""
    ROWS: tl.constexpr = levels.shape[0]
    rows, columns = _rows(ROWS), tl.arange(0, ROW)[None, :]
    placed = (_bits(levels) - _ROUNDER_BITS) << columns % 4 * BITS
    first = tl.sum(tl.where(columns < 4, placed, 0), 1)
    second = tl.sum(tl.where(columns < 4, 0, placed), 1)
    if BITS == 8:
        tl.store(_array(cell + 4 * ROWS, tl.int32) + rows, second)
    else:
        first += second << 4 * BITS
        if BITS == 6:
            tl.store(_array(cell + 4 * ROWS, tl.int16) + rows, (second >> 8).to(tl.int16))
    tl.store(_array(cell, tl.int32) + rows, first)
    tl.store(_array(cell + BITS * ROWS, tl.int32) + rows // ROW, header)


@triton.jit
def load_decoded(cell, ROWS: tl.constexpr, BITS: tl.constexpr):
    rows, columns = _rows(ROWS), tl.arange(0, ROW)[None, :]
    first = tl.load(_array(cell, tl.uint32) + rows)
    if BITS == 8:
        second = tl.load(_array(cell + 4 * ROWS, tl.uint32) + rows)
    else:
        second = first >> 4 * BITS
        if BITS == 6:
            second |= tl.load(_array(cell + 4 * ROWS, tl.uint16) + rows).to(tl.uint32) << 8
    header = tl.load(_array(cell + BITS * ROWS, tl.int32) + rows // ROW)

    # A level is not shifted down: it is given an exponent that makes its last bit worth 1.
    quads = _bits(tl.where(columns < 4, first[:, None], second[:, None]))
    place = columns % 2 * BITS
    exponent = _ROUNDER_BITS - (place << 23)
    fields = (quads >> (columns & 2) * BITS) & ((2**BITS - 1) << place)
    return _on_grid(_float(fields | exponent) - _float(exponent), header)


@triton.jit
def _on_grid(steps, header):
    # The product is exact, so fusing it changes nothing.
    return tl.fma(steps, _float(header << 16)[:, None], _float(header & -0x10000)[:, None])


@triton.jit
def _rows(ROWS: tl.constexpr):
    # Wider accesses would move a row's word to another thread, through shared memory.
    return tl.max_contiguous(tl.arange(0, ROWS), 1)


@triton.jit
def _block_range(values):
    """For each row, the least and the greatest value of its block."""
    ROWS: tl.constexpr = values.shape[0]
    lows = tl.reshape(tl.reduce(values, 1, _least), (ROWS // ROW, ROW))
    highs = tl.reshape(tl.reduce(values, 1, _greatest), (ROWS // ROW, ROW))
    low = tl.broadcast_to(tl.reduce(lows, 1, _least)[:, None], lows.shape)
    high = tl.broadcast_to(tl.reduce(highs, 1, _greatest)[:, None], highs.shape)
    return tl.reshape(low, (ROWS,)), tl.reshape(high, (ROWS,))


@triton.jit
def _least(left, right):
    return tl.minimum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _greatest(left, right):
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _array(address, kind: tl.constexpr):
    return address.to(tl.pointer_type(kind))


@triton.jit
def _bits(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)
