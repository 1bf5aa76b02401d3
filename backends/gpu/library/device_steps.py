"""Triton kernels for the arithmetic before and after a call of the vendor's library.

They give the same bits as the torch operations in generic/library.py and generic/ordered.py.
"""

import triton
import triton.language as tl

from ..common import device_math as math

#: How many values one program handles.
BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["mode"])
def carry(source, carried, count, mode):
    """Widens `source` to float32, or to int32 keys for MAX (nonzero `mode`) and MIN."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at, at < count).to(tl.float32)
    if carried.dtype.element_ty == tl.int32:
        winner = tl.where(mode != 0, 0x7FFFFFFF, -0x7FFFFFFF - 1)
        values = tl.where(values != values, winner, _reorder(values.to(tl.int32, bitcast=True)))
    tl.store(carried + at, values, at < count)


@triton.jit
def restore(carried, out, count, DIVISOR: tl.constexpr):
    """Undoes `carry`, and divides a sum by DIVISOR."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(carried + at, at < count)
    if carried.dtype.element_ty == tl.int32:
        values = _reorder(values).to(tl.float32, bitcast=True)
    elif DIVISOR > 1:
        values = tl.div_rn(values, tl.full((BLOCK,), DIVISOR, tl.float32))
    tl.store(out + at, values.to(out.dtype.element_ty), at < count)


@triton.jit(do_not_specialize=["mode"])
def reduce_rows(
    everyone, out, count, mode, SIZE: tl.constexpr, EXTREMUM: tl.constexpr, PDL: tl.constexpr
):
    """Reduces `everyone`, a row of `count` values from each of SIZE ranks, into `out`."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if PDL:
        tl.extra.cuda.gdc_wait()
    rows = ()
    for rank in tl.static_range(SIZE):
        rows += (tl.load(everyone + rank * count + at, at < count).to(tl.float32),)
    total = math.tree(rows, 0, SIZE, mode, EXTREMUM)
    tl.store(out + at, math.finished(total, mode, SIZE, EXTREMUM, out.dtype.element_ty), at < count)


@triton.jit
def _reorder(bits):
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
