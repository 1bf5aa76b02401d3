"""The one-shot all-reduce kernel, for small tensors.

Every rank sends its whole tensor to every peer with the LL protocol (see device_ll.py), and then
reduces all ranks' values itself.
"""

import triton
import triton.language as tl

from ..common import device_math as math
from . import device_ll as ll


@triton.jit(
    do_not_specialize=["count", "rank", "mode"], do_not_specialize_on_alignment=["source", "out"]
)
def one_shot(
    source,
    out,
    count,
    buffers,
    status,
    rank,
    mode,
    EXTREMUM: tl.constexpr,
    THREADS: tl.constexpr,
    TARGET: tl.constexpr,
):
    """All-reduces `count` values from `source` into `out`. Each thread handles 4 bytes.

    `buffers[i]` is the buffer of rank `(rank + i) % SIZE`, and `status` is the address of the
    status words. EXTREMUM and `mode` select the op (see device_math.py). A program that gives up on
    a peer writes NaN.
    """
    SIZE: tl.constexpr = len(buffers)
    SLOT: tl.constexpr = 8 * THREADS
    dtype: tl.constexpr = source.dtype.element_ty
    region = ll.region_of(tl.program_id(0), SIZE, SLOT)
    at = tl.program_id(0) * THREADS + ll.lanes_of(THREADS)

    number, failed = ll.state(buffers[0] + region)
    own = ll.load_word(source, at, count, False)
    words, failed = ll.exchange(
        (own,) * SIZE, buffers, region, number + 1, failed, status, rank, False, SLOT, TARGET
    )
    ll.save(buffers[0] + region, number + 1, failed)
    totals, results = ll.reduced(words, dtype, mode, EXTREMUM), ()
    for column in tl.static_range(len(totals)):
        results += (math.finished(totals[column], mode, SIZE, EXTREMUM, dtype),)
    ll.store_word(out, at, count, results, False)
