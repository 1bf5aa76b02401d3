"""Triton kernels for attention with an online softmax, and for quantising its result.

Inputs are indexed as [batch, heads, length, head size]. The kernels write a contiguous output in
the order [batch, length, heads, head size].
"""

import triton
import triton.language as tl

from ..common import device_math as math
from ..common import device_nvfp4 as nvfp4

_LOG2_E = tl.constexpr(1.4426950408889634)
#: A record of `partials` has a row's weighted sum of values, and then this many floats: the highest
#: score, the sum of the exponentials, and padding to a multiple of 16 bytes.
RECORD_TAIL = tl.constexpr(4)


@triton.jit(do_not_specialize=["length", "keys", "span", "splits"])
def attention(
    q,
    k,
    v,
    mask,
    k_scale,
    v_scale,
    output_scale,
    out,
    block_scales,
    partials,
    q_strides,
    k_strides,
    v_strides,
    mask_strides,
    key_heads,
    length,
    keys,
    span,
    splits,
    scale,
    SHARE: tl.constexpr,
    SIZE: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    FP8_MAX: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
):
    """Computes one block of QUERIES query rows per program, reading KEYS keys at a time.

    SHARE query heads share each key head (grouped-query attention). A program interleaves those
    heads in its rows: row r is token `r // SHARE` of head `r % SHARE`. So even a single decoded
    token fills several rows of a tensor-core tile, and the shared keys are read only once.

    `length` is the number of queries, `keys` the number of keys, and SIZE the head size. The
    columns of v are split among SLICES programs. With `partials`, the keys are split as well, into
    `splits` runs of `span`, and `combine` makes the result. For the outputs see `_store`.

    `mask` is boolean or additive. `k` and `v` are float8 if they have a scale. PDL means
    programmatic dependent launch, so the kernel must wait for the previous one before it reads.
    """
    program, blocks = tl.program_id(0) // SLICES, tl.cdiv(length * SHARE, QUERIES)
    column = tl.program_id(0) % SLICES * (SIZE // SLICES)
    mine = column + tl.arange(0, SIZE // SLICES)[None, :]
    begin, end = 0, keys
    if partials is not None:
        split, program = program % splits, program // splits
        begin, end = split * span, tl.minimum(keys, split * span + span)
    # Run the blocks in reverse: with a causal mask the last blocks see the most keys, and the
    # longest work should start first.
    block, group = blocks - 1 - program % blocks, program // blocks
    sequence, key_head = (group // key_heads).to(tl.int64), (group % key_heads).to(tl.int64)
    rows, columns = block * QUERIES + tl.arange(0, QUERIES), tl.arange(0, SIZE)[None, :]
    tokens, heads = rows // SHARE, key_head * SHARE + rows % SHARE
    is_real = (tokens < length)[:, None]
    if IS_CAUSAL:
        end = tl.minimum(end, tl.minimum(length, (block * QUERIES + QUERIES - 1) // SHARE + 1))
    if PDL:
        tl.extra.cuda.gdc_wait()

    starts = sequence * q_strides[0] + heads * q_strides[1] + tokens * q_strides[2]
    queries = tl.load(q + starts[:, None] + columns, is_real, 0.0)
    divisor = 1.0 if output_scale is None else tl.load(output_scale)
    gain = 1.0 if v_scale is None else tl.load(v_scale)
    k += sequence * k_strides[0] + key_head * k_strides[1]
    v += sequence * v_strides[0] + key_head * v_strides[1]
    is_additive: tl.constexpr = False if mask is None else mask.dtype.element_ty.is_floating()
    if mask is not None:
        starts = sequence * mask_strides[0] + heads * mask_strides[1] + tokens * mask_strides[2]
        mask += starts[:, None]
    # The scores are kept times log2(e), for exp2. That would overflow a mask's lowest value.
    UNIT: tl.constexpr = _LOG2_E if is_additive else 1.0
    factor = scale * (1.0 if is_additive else _LOG2_E)
    if k_scale is not None:
        queries, shrinkage = _as_float16(queries)
        factor = (factor * tl.load(k_scale) * shrinkage)[:, None]

    # The online softmax's state for each row: the highest score so far, the sum of the
    # exponentials, and the weighted sum of the values.
    highest = tl.full((QUERIES,), float("-inf"), tl.float32)
    weight = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, SIZE // SLICES), tl.float32)
    for first in range(begin, end, KEYS):
        places = first + tl.arange(0, KEYS)
        is_key = (places < end)[:, None]
        these = tl.load(k + (places * k_strides[2])[:, None] + columns, is_key, 0.0)
        values = tl.load(v + (places * v_strides[2])[:, None] + mine, is_key, 0.0)
        if v_scale is not None:
            values = values.to(tl.float16)
        scores = tl.dot(queries, tl.trans(these.to(queries.dtype))) * factor
        is_seen = places[None, :] < end
        if IS_CAUSAL:
            is_seen &= places[None, :] <= tokens[:, None]
        if mask is not None:
            given = tl.load(mask + places[None, :] * mask_strides[3], is_real & is_seen, 0)
            if is_additive:
                scores += given.to(tl.float32)
            else:
                is_seen &= given != 0
        scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        base = tl.where(higher == float("-inf"), 0.0, higher)
        shares, kept = tl.exp2((scores - base[:, None]) * UNIT), tl.exp2((highest - base) * UNIT)
        weight, highest = weight * kept + tl.sum(shares, 1), higher
        total = tl.dot(shares.to(values.dtype), values, total * kept[:, None])

    places = ((sequence * length + tokens) * key_heads * SHARE + heads)[:, None]
    if partials is None:
        result = (total * (gain * _inverse(weight))[:, None]).to(q.dtype.element_ty)
        _store(result, divisor, out, block_scales, places * SIZE + column, is_real, FP8_MAX)
    else:
        records = partials + (places * splits + split) * (SIZE + RECORD_TAIL)
        tl.store(records + mine, total * gain, is_real)
        tl.store(records + SIZE, highest[:, None], is_real & (column == 0))
        tl.store(records + SIZE + 1, weight[:, None], is_real & (column == 0))


@triton.jit(do_not_specialize=["splits"])
def combine(
    partials,
    output_scale,
    out,
    block_scales,
    splits,
    SIZE: tl.constexpr,
    IS_FLOAT16: tl.constexpr,
    IS_ADDITIVE: tl.constexpr,
    FP8_MAX: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Merges the `splits` records of one head of one token. SPLITS is a power of two above them."""
    row, parts = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    records = partials + (row * splits + parts) * (SIZE + RECORD_TAIL)
    if PDL:
        tl.extra.cuda.gdc_wait()
    totals = tl.load(records + tl.arange(0, SIZE)[None, :], parts < splits, 0.0)
    highests = tl.load(records + SIZE, parts < splits, float("-inf"))
    weights = tl.load(records + SIZE + 1, parts < splits, 0.0)
    divisor = 1.0 if output_scale is None else tl.load(output_scale)

    highest = tl.max(highests)
    base = tl.where(highest == float("-inf"), 0.0, highest)
    kept = tl.exp2((highests - base) * (_LOG2_E if IS_ADDITIVE else 1.0))
    result = tl.sum(totals * kept, 0, keep_dims=True) * _inverse(tl.sum(weights * kept))
    start = tl.full((1, 1), SIZE, tl.int64) * row
    result = result.to(tl.float16) if IS_FLOAT16 else result.to(tl.bfloat16)
    _store(result, divisor, out, block_scales, start, start >= 0, FP8_MAX)


@triton.jit
def _as_float16(queries):
    """Returns the queries as float16, and for each row the power of two that undoes the change.

    GPUs convert float8 to float16 several times as fast as to bfloat16. A row of bfloat16 is first
    scaled so that its largest value is near the top of float16's range.
    """
    if queries.dtype == tl.float16:
        shrinkage = tl.full((queries.shape[0],), 1.0, tl.float32)
    else:
        largest = tl.max(tl.abs(queries.to(tl.float32)), 1)
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)
        shrinkage = (exponent << 23).to(tl.float32, bitcast=True)
        growth = (254 - exponent << 23).to(tl.float32, bitcast=True)
        queries = (queries.to(tl.float32) * growth[:, None]).to(tl.float16)
    return queries, shrinkage


@triton.jit
def _inverse(weight):
    """A query that sees no key gives zeros."""
    return tl.where(weight == 0, 0.0, 1.0 / weight)


@triton.jit
def _store(rows, divisor, out, block_scales, starts, is_real, FP8_MAX: tl.constexpr):
    """Stores `rows` at the indices `starts`.

    They become NVFP4 if there are `block_scales`, and float8 if FP8_MAX is not 0.
    """
    if block_scales is not None:
        nvfp4.store(rows, divisor, out, block_scales, starts, is_real)
    else:
        if FP8_MAX > 0:
            rows = math.float8(rows, divisor, FP8_MAX, out.dtype.element_ty)
        tl.store(out + starts + tl.arange(0, rows.shape[1])[None, :], rows, is_real)


@triton.jit
def encode_nvfp4(values, scale, packed, block_scales, count, ROWS: tl.constexpr):
    """Encodes `count` contiguous values. Each program handles ROWS blocks."""
    starts = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]) * nvfp4.BLOCK
    wide = tl.load(values + starts + tl.arange(0, nvfp4.BLOCK)[None, :], starts < count)
    nvfp4.store(wide, tl.load(scale), packed, block_scales, starts, starts < count)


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
