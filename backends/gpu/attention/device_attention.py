"""Triton kernels for attention with an online softmax, and for quantising its result to FP8.

Inputs are indexed as [batch, heads, length, head size]. Both kernels write a contiguous output in
the order [batch, length, heads, head size].
"""

import triton
import triton.language as tl

from ..common import device_math as math


@triton.jit(do_not_specialize=["length", "keys"])
def attention(
    q,
    k,
    v,
    output_scale,
    out,
    q_strides,
    k_strides,
    v_strides,
    key_heads,
    length,
    keys,
    factor,
    SHARE: tl.constexpr,
    SIZE: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    FP8_MAX: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SLICES: tl.constexpr,
):
    """Computes one block of QUERIES query rows per program, reading KEYS keys at a time.

    SHARE query heads share each key head (grouped-query attention). A program interleaves those
    heads in its rows: row r is token `r // SHARE` of head `r % SHARE`. So even a single decoded
    token fills several rows of a tensor-core tile, and the shared keys are read only once.

    `length` is the number of queries, `keys` the number of keys, and SIZE the head size. The
    columns of v are split among SLICES programs. `factor` is the softmax scale times log2(e),
    because the kernel uses exp2. With an `output_scale`, the result is divided by it and stored as
    float8, saturated at FP8_MAX.
    """
    program, blocks = tl.program_id(0) // SLICES, tl.cdiv(length * SHARE, QUERIES)
    mine = tl.program_id(0) % SLICES * (SIZE // SLICES) + tl.arange(0, SIZE // SLICES)[None, :]
    # Run the blocks in reverse: with a causal mask the last blocks see the most keys, and the
    # longest work should start first.
    block, group = blocks - 1 - program % blocks, program // blocks
    sequence, key_head = (group // key_heads).to(tl.int64), (group % key_heads).to(tl.int64)
    rows, columns = block * QUERIES + tl.arange(0, QUERIES), tl.arange(0, SIZE)[None, :]
    tokens, heads = rows // SHARE, key_head * SHARE + rows % SHARE
    is_real = (tokens < length)[:, None]

    starts = sequence * q_strides[0] + heads * q_strides[1] + tokens * q_strides[2]
    queries = tl.load(q + starts[:, None] + columns, is_real, 0.0)
    if output_scale is not None:
        divisor = tl.load(output_scale)
    k += sequence * k_strides[0] + key_head * k_strides[1]
    v += sequence * v_strides[0] + key_head * v_strides[1]
    end = keys
    if IS_CAUSAL:
        end = tl.minimum(keys, tl.minimum(length, (block * QUERIES + QUERIES - 1) // SHARE + 1))

    # The online softmax's state for each row: the highest score so far, the sum of the
    # exponentials, and the weighted sum of the values.
    highest = tl.full((QUERIES,), float("-inf"), tl.float32)
    weight = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, SIZE // SLICES), tl.float32)
    for first in range(0, end, KEYS):
        places = first + tl.arange(0, KEYS)
        is_key = (places < end)[:, None]
        these = tl.load(k + (places * k_strides[2])[:, None] + columns, is_key, 0.0)
        values = tl.load(v + (places * v_strides[2])[:, None] + mine, is_key, 0.0)
        is_seen = places[None, :] < end
        if IS_CAUSAL:
            is_seen &= places[None, :] <= tokens[:, None]
        scores = tl.where(is_seen, tl.dot(queries, tl.trans(these)) * factor, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        base = tl.where(higher == float("-inf"), 0.0, higher)
        shares, kept = tl.exp2(scores - base[:, None]), tl.exp2(highest - base)
        weight, highest = weight * kept + tl.sum(shares, 1), higher
        total = tl.dot(shares.to(values.dtype), values, total * kept[:, None])

    result = (total * (1.0 / weight)[:, None]).to(queries.dtype)
    if output_scale is not None:
        result = math.float8(result, divisor, FP8_MAX, out.dtype.element_ty)
    starts = ((sequence * length + tokens) * key_heads * SHARE + heads) * SIZE
    tl.store(out + starts[:, None] + mine, result, is_real)


@triton.jit(do_not_specialize=["length"])
def quantize(
    values,
    scale,
    out,
    strides,
    length,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    FP8_MAX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Divides `values` by `scale`, and stores them in `out` as float8, saturated at FP8_MAX.

    Each program handles ROWS rows, where a row is one head of one token. COLUMNS is the head size,
    SIZE, rounded up to a power of two.
    """
    blocks = tl.cdiv(length * HEADS, ROWS)
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    rows = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    is_real = (rows < length * HEADS) & (columns < SIZE)
    heads, tokens = (rows % HEADS).to(tl.int64), rows // HEADS
    starts = sequence * strides[0] + heads * strides[1] + tokens * strides[2]
    wide = tl.load(values + starts + columns, is_real)
    narrow = math.float8(wide, tl.load(scale), FP8_MAX, out.dtype.element_ty)
    tl.store(out + (sequence * length * HEADS + rows) * SIZE + columns, narrow, is_real)
