"""The kernel for small tensors: each rank sends its values to all, and reduces all."""

import triton
import triton.language as tl

from ..common import device_math as math
from . import device_mail as mail


@triton.jit(
    do_not_specialize=["count", "rank", "mode"], do_not_specialize_on_alignment=["source", "out"]
)
def one_shot(
    source,
    out,
    count,
    buffers,
    watch,
    rank,
    mode,
    EXTREMUM: tl.constexpr,
    THREADS: tl.constexpr,
    TARGET: tl.constexpr,
):
    """`buffers` starts with this rank's and goes round. A thread has four bytes of the tensor."""
    SIZE: tl.constexpr = len(buffers)
    CELL: tl.constexpr = 8 * THREADS
    dtype: tl.constexpr = source.dtype.element_ty
    region = mail.region_of(tl.program_id(0), SIZE, CELL)
    at = tl.program_id(0) * THREADS + mail.lanes_of(THREADS)

    number, failed = mail.state(buffers[0] + region)
    own = mail.load_word(source, at, count, False)
    words, failed = mail.exchange(
        (own,) * SIZE, buffers, region, number + 1, failed, watch, rank, False, CELL, TARGET
    )
    mail.save(buffers[0] + region, number + 1, failed)
    totals, results = mail.reduced(words, dtype, mode, EXTREMUM), ()
    for column in tl.static_range(len(totals)):
        results += (math.finished(totals[column], mode, SIZE, EXTREMUM, dtype),)
    mail.store_word(out, at, count, results, False)
