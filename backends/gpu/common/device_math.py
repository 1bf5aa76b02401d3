"""Triton functions for the kernels' arithmetic: reductions, float8 conversion and lossy codecs.

The reductions give the same bits as accel's CPU reducers (see docs/numerics.md). Two arguments
select the op. The constant EXTREMUM is true for MAX and MIN, and false for SUM and MEAN. The
run-time `mode` is nonzero for MAX and MEAN, and zero for MIN and SUM.

The codecs give the same values as accel/tensors/codecs.py. They quantise blocks of 64 values. Each
value becomes a BITS-bit integer, its level, and decodes as `low + level * step`. A block's 32-bit
header holds `low` in its upper half and `step` in its lower half, both as bfloat16. The codec
functions work on tensors of shape [rows, ROW], where a row is the 8 values that one thread holds.
"""

import triton
import triton.language as tl

#: The number of values in a row, which one thread holds. ROW rows make one codec block.
ROW = tl.constexpr(8)
# Adding 2**23 to a small float32 leaves the nearest integer in its low bits. That is faster than a
# conversion to int.
_ROUNDER = tl.constexpr(2.0**23)
_ROUNDER_BITS = tl.constexpr(0x4B000000)
# A block whose range is at least this wide decodes as NaN.
_WIDEST_SPREAD = tl.constexpr(2.0**127)
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def combine(left, right, mode, EXTREMUM: tl.constexpr):
    """Returns the sum of two float32 operands or, with EXTREMUM, their maximum or minimum.

    A nonzero `mode` selects the maximum. Both extrema propagate NaN and order -0 below +0.
    """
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
    """Reduces `values[FIRST : FIRST + COUNT]`, one entry per rank, as a pairwise tree.

    Neighbours are combined first, as in (x0 + x1) + (x2 + x3). The CPU uses the same order.
    """
    if COUNT == 1:
        total = values[FIRST]
    else:
        HALF: tl.constexpr = triton.next_power_of_2(COUNT) // 2
        left = tree(values, FIRST, HALF, mode, EXTREMUM)
        right = tree(values, FIRST + HALF, COUNT - HALF, mode, EXTREMUM)
        total = combine(left, right, mode, EXTREMUM)
    return total


@triton.jit
def divided(total, mode, SIZE: tl.constexpr):
    """Returns `total / SIZE`, correctly rounded, for MEAN (nonzero `mode`), or `total` for SUM."""
    if SIZE & (SIZE - 1) == 0:
        total *= tl.where(mode != 0, 1.0 / SIZE, 1.0)
    elif mode != 0:
        total = tl.div_rn(total, tl.full(total.shape, SIZE, tl.float32))
    return total


@triton.jit
def finished(total, mode, SIZE: tl.constexpr, EXTREMUM: tl.constexpr, dtype: tl.constexpr):
    """Turns a float32 reduction into the final result: divides for MEAN, and rounds to `dtype`."""
    if not EXTREMUM:
        total = divided(total, mode, SIZE)
    return rounded(total, dtype)


@triton.jit
def narrowed(values, dtype: tl.constexpr, TARGET: tl.constexpr):
    """Casts float32 values to `dtype`, so that a NaN has the same bits on every rank.

    A plain cast is enough on NVIDIA GPUs, whose arithmetic produces only one NaN bit pattern.
    """
    return values.to(dtype) if TARGET == "cuda" else rounded(values, dtype)


@triton.jit
def float8(values, scale, FP8_MAX: tl.constexpr, dtype: tl.constexpr):
    """Returns `values / scale` as the float8 `dtype`, saturated at +-FP8_MAX. NaN stays NaN.

    Dividing each value would take longer than loading and storing it. So this multiplies by the
    reciprocal and corrects the product by its exact remainder, which rounds as a division does.
    Negation is written as `* -1.0` because Triton's unary minus loses the sign of a zero.
    """
    # Multiply the values and the scale by the same signed power of two, so that the scale is
    # positive and nothing below overflows.
    shift = tl.where(
        tl.abs(scale) > 2.0**60, 2.0**-64, tl.where(tl.abs(scale) < 2.0**-60, 2.0**64, 1.0)
    )
    shift = tl.where(scale < 0, -shift, shift)
    scale = least(greatest(scale * shift, 2.0**-100), 2.0**100)
    values = least(greatest(values.to(tl.float32) * shift, scale * -FP8_MAX), scale * FP8_MAX)
    inverse = tl.div_rn(1.0, scale)
    rough = values * inverse
    return tl.fma(tl.fma(rough, scale, values * -1.0), inverse * -1.0, rough).to(dtype)


@triton.jit
def rounded(total, dtype: tl.constexpr):
    """Rounds float32 to `dtype`, and gives every NaN the bit pattern that the CPU writes."""
    if dtype == tl.float32:
        bits = tl.where(total != total, 0x7FC00000, _bits(total))
    else:
        nan: tl.constexpr = 0x7E00 if dtype == tl.float16 else 0x7FC0
        bits = tl.where(total != total, nan, total.to(dtype).to(tl.int16, bitcast=True))
    return bits.to(dtype, bitcast=True)


@triton.jit
def quantize(values, BITS: tl.constexpr):
    """Quantises float32 values with the BITS-bit codec, and returns (levels, headers).

    Each level is a float32 with _ROUNDER added, so its low bits hold the integer. There is one
    header per row: that of the block which contains the row.
    """
    low, high = _block_range(values)
    low_bits = (_bits(low) + tl.where(low < 0, 0xFFFF, 0)) & -0x10000
    low = _float(low_bits)
    spread = high - low
    step = tl.maximum(spread * (1.0 / (2**BITS - 1)), _SMALLEST_NORMAL)
    step_bits = (_bits(step) + 0xFFFF) & -0x10000
    # The GPU's fast division is approximate, but matches a true division once rounded to 13 bits.
    scale = _float((_bits(1.0 / _float(step_bits)) + 0x400) & -0x800)
    levels = tl.fma(values - low[:, None], scale[:, None], _ROUNDER)
    return levels, low_bits | tl.where(spread < _WIDEST_SPREAD, step_bits >> 16, 0x7FC0)


@triton.jit
def dequantize(levels, header):
    """Decodes the output of `quantize` to float32, giving the values that a receiver would get."""
    return _on_grid(levels - _ROUNDER, header)


@triton.jit
def store_packed(slot, levels, header, BITS: tl.constexpr):
    """Bit-packs the output of `quantize`, and stores it at the address `slot`.

    A row packs into ROW * BITS bits. Three arrays are stored back to back: the first 32 bits of
    each row, the remaining bits of each row (none for int4), and the header of each block.
    """
    ROWS: tl.constexpr = levels.shape[0]
    rows, columns = _rows(ROWS), tl.arange(0, ROW)[None, :]
    placed = (_bits(levels) - _ROUNDER_BITS) << columns % 4 * BITS
    first = tl.sum(tl.where(columns < 4, placed, 0), 1)
    second = tl.sum(tl.where(columns < 4, 0, placed), 1)
    if BITS == 8:
        tl.store(_array(slot + 4 * ROWS, tl.int32) + rows, second)
    else:
        first += second << 4 * BITS
        if BITS == 6:
            tl.store(_array(slot + 4 * ROWS, tl.int16) + rows, (second >> 8).to(tl.int16))
    tl.store(_array(slot, tl.int32) + rows, first)
    tl.store(_array(slot + BITS * ROWS, tl.int32) + rows // ROW, header)


@triton.jit
def load_decoded(slot, ROWS: tl.constexpr, BITS: tl.constexpr):
    """Loads ROWS rows that `store_packed` wrote at the address `slot`, and decodes to float32."""
    rows, columns = _rows(ROWS), tl.arange(0, ROW)[None, :]
    first = tl.load(_array(slot, tl.uint32) + rows)
    if BITS == 8:
        second = tl.load(_array(slot + 4 * ROWS, tl.uint32) + rows)
    else:
        second = first >> 4 * BITS
        if BITS == 6:
            second |= tl.load(_array(slot + 4 * ROWS, tl.uint16) + rows).to(tl.uint32) << 8
    header = tl.load(_array(slot + BITS * ROWS, tl.int32) + rows // ROW)

    # Instead of shifting each level down to bit 0, OR in a float exponent that makes the level's
    # lowest bit worth 1. Subtracting that exponent's value then leaves the level as a float.
    quads = _bits(tl.where(columns < 4, first[:, None], second[:, None]))
    place = columns % 2 * BITS
    exponent = _ROUNDER_BITS - (place << 23)
    fields = (quads >> (columns & 2) * BITS) & ((2**BITS - 1) << place)
    return _on_grid(_float(fields | exponent) - _float(exponent), header)


@triton.jit
def _on_grid(steps, header):
    """Decodes levels as `low + steps * step`. Each row's header holds its `low` and `step`."""
    # The product is exact, so an FMA gives the same bits as a separate multiply and add.
    return tl.fma(steps, _float(header << 16)[:, None], _float(header & -0x10000)[:, None])


@triton.jit
def _rows(ROWS: tl.constexpr):
    """Returns the row indices 0 to ROWS - 1, with a hint that stops Triton from vectorising."""
    # Vectorised accesses would move a row's data to another thread, through shared memory.
    return tl.max_contiguous(tl.arange(0, ROWS), 1)


@triton.jit
def _block_range(values):
    """Returns, for each row, the minimum and the maximum of the block that contains the row."""
    ROWS: tl.constexpr = values.shape[0]
    lows = tl.reshape(tl.reduce(values, 1, least), (ROWS // ROW, ROW))
    highs = tl.reshape(tl.reduce(values, 1, greatest), (ROWS // ROW, ROW))
    low = tl.broadcast_to(tl.reduce(lows, 1, least)[:, None], lows.shape)
    high = tl.broadcast_to(tl.reduce(highs, 1, greatest)[:, None], highs.shape)
    return tl.reshape(low, (ROWS,)), tl.reshape(high, (ROWS,))


@triton.jit
def least(left, right):
    return tl.minimum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def greatest(left, right):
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
