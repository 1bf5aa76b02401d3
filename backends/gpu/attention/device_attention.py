"""Attention with a running softmax, and quantisation. All of it runs on the GPU.

Results are laid out as [batch, length, heads, head size].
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
    MOST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SLICES: tl.constexpr,
):
    """The SHARE heads that have the same keys take turns in a program's rows.

    So even one token fills a part of a matrix unit, and its keys are read once. SLICES programs
    share the columns of v. `factor` is the scale, for powers of two.
    """
    program, blocks = tl.program_id(0) // SLICES, tl.cdiv(length * SHARE, QUERIES)
    mine = tl.program_id(0) % SLICES * (SIZE // SLICES) + tl.arange(0, SIZE // SLICES)[None, :]
    # Causal blocks grow, and the longest should not be the last to start.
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
        result = math.float8(result, divisor, MOST, out.dtype.element_ty)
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
    MOST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A row is one head of one token."""
    blocks = tl.cdiv(length * HEADS, ROWS)
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    rows = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    is_real = (rows < length * HEADS) & (columns < SIZE)
    heads, tokens = (rows % HEADS).to(tl.int64), rows // HEADS
    starts = sequence * strides[0] + heads * strides[1] + tokens * strides[2]
    wide = tl.load(values + starts + columns, is_real)
    narrow = math.float8(wide, tl.load(scale), MOST, out.dtype.element_ty)
    tl.store(out + (sequence * length * HEADS + rows) * SIZE + columns, narrow, is_real)
