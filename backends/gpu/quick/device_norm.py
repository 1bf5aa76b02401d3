"""One Triton kernel for an all-reduce, a residual add, an RMSNorm and optional quantisation.

A single SM would be slow to move a whole row, so each row is split among PARTS programs of one warp
each. A program all-reduces its part with the LL protocol (see device_ll.py). The programs of a row
then exchange their partial sums of squares on their own GPU. They wait for each other, so all
programs of a launch must be resident at once.

Every rank normalises every row, because ranks may have different residuals and weights.
"""

import triton
import triton.language as tl

from ..common import device_math as math
from ..common import device_nvfp4 as nvfp4
from ..ipc import device_sync as sync
from . import device_ll as ll


@triton.jit(do_not_specialize=["rank"])
def add_rms_norm(
    source,
    residual,
    weight,
    scale,
    out,
    block_scales,
    total,
    eps,
    buffers,
    status,
    rank,
    WIDTH: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    ADDS_ONE: tl.constexpr,
    FP8_MAX: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WORDS: tl.constexpr,
    PEEKS: tl.constexpr,
    ALIGNED: tl.constexpr,
    SLOT: tl.constexpr,
    PDL: tl.constexpr,
    THREADS: tl.constexpr,
    TARGET: tl.constexpr,
):
    """Computes `total = all_reduce(source) + residual` and `out = rms_norm(total) * weight`.

    Rows have WIDTH values. `residual` and `scale` may be None. With a `scale`, `out` is divided by
    it and stored as NVFP4 if there are `block_scales`, and else as float8, saturated at FP8_MAX.
    For ROUNDS_FIRST and ADDS_ONE, see `Weighting`. `buffers[i]` is rank `(rank + i) % SIZE`'s.

    Each program handles BLOCKS blocks of WORDS 4-byte words. If BLOCKS is 1, the all-reduce is
    one-shot: every rank receives and sums the whole block. Otherwise there is one block per rank
    and it is two-shot: each rank sums its own block, then sends that sum to its peers.

    PDL means programmatic dependent launch, so the kernel must wait for the previous
    kernel before it reads memory. For PEEKS and SLOT see `ll.exchange`, and for ALIGNED
    `ll.load_word`.
    """
    SIZE: tl.constexpr = len(buffers)
    dtype: tl.constexpr = source.dtype.element_ty
    program = tl.program_id(0)
    part, start = program % PARTS, program // PARTS * WIDTH
    region, at = ll.region_of(program, SIZE, SLOT), part * BLOCKS * WORDS + ll.lanes_of(WORDS)
    lanes = ll.lanes_of(64 if PARTS > THREADS else THREADS)
    others = buffers[0] + ll.region_of(program - part + lanes, SIZE, SLOT)
    if PDL:
        tl.extra.cuda.gdc_wait()

    # Issue all loads first, so that their latencies overlap.
    number, failed = ll.state(buffers[0] + region)
    if BLOCKS == 1:
        words = _blocks(source + start, at, WIDTH, 1, ALIGNED) * SIZE
    else:
        words = ()
        for distance in tl.static_range(SIZE):
            owned = at + (rank + distance) % SIZE * WORDS
            words += (ll.load_word(source + start, owned, WIDTH, ALIGNED),)
    if PARTS > 1:
        # Read the exchange counts of the row's programs, which give the flags of their partial
        # sums. This is race-free: a program updates its count only after it has received all
        # partial sums, and each program sends its partial sum after this read.
        numbers = tl.load(others.to(tl.pointer_type(tl.int32)), lanes < PARTS, 0)
    if residual is not None:
        addends = _blocks(residual + start, at, WIDTH, BLOCKS, ALIGNED)
    weights = _blocks(weight, at, WIDTH, BLOCKS, ALIGNED)
    if scale is not None:
        divisor = tl.load(scale)

    last = number + 1
    words, failed = ll.exchange(
        words, buffers, region, last, failed, status, rank, PEEKS, SLOT, TARGET
    )
    sums = (ll.pack(_narrowed(ll.reduced(words, dtype, 0, False), dtype, TARGET)),)
    if BLOCKS > 1:
        last, words = last + 1, sums * SIZE
        sums, failed = ll.exchange(
            words, buffers, region, last, failed, status, rank, PEEKS, SLOT, TARGET
        )

    totals, squares = (), tl.zeros((WORDS,), tl.float32)
    for block in tl.static_range(BLOCKS):
        word = sums[block]
        if residual is not None:
            added = ll.reduced((word, addends[block]), dtype, 0, False)
            word = ll.pack(_narrowed(added, dtype, TARGET))
        totals += (ll.unpack(word, dtype),)
        for column in tl.static_range(len(totals[block])):
            squares += totals[block][column] * totals[block][column]
    square = tl.sum(squares)
    if PARTS > 1:
        partial = square.to(tl.int32, bitcast=True)
        ll.send(buffers[0] + region + ll.PARTIAL, partial, number + 1, None)
    for block in tl.static_range(BLOCKS):
        values = _narrowed(totals[block], dtype, TARGET)
        ll.store_word(total + start, at + block * WORDS, WIDTH, values, ALIGNED)
    if PARTS > 1:
        square, failed = _sum_partials(others, numbers + 1, failed, status, rank, PARTS, TARGET)
    ll.save(buffers[0] + region, last, failed)

    mean = square * (1.0 / WIDTH) + eps
    lift = tl.where(mean < 2.0**-100, 2.0**16, 1.0)  # rsqrt flushes subnormals to zero
    factor = tl.rsqrt(mean * lift * lift) * lift
    for block in tl.static_range(BLOCKS):
        results = ()
        for column in tl.static_range(len(totals[block])):
            normed = totals[block][column] * factor
            if ROUNDS_FIRST:
                normed = normed.to(dtype).to(tl.float32)
            gain = ll.unpack(weights[block], dtype)[column]
            if ADDS_ONE:
                gain += 1.0
            normed *= gain
            result = math.narrowed(normed, dtype, TARGET)
            if FP8_MAX > 0:
                result = math.float8(result, divisor, FP8_MAX, out.dtype.element_ty)
            results += (result,)
        if block_scales is None:
            ll.store_word(out + start, at + block * WORDS, WIDTH, results, ALIGNED)
        else:
            outs = out + start // 2, block_scales + start // nvfp4.BLOCK
            _store_nvfp4(results, divisor, outs, at + block * WORDS, WIDTH)


@triton.jit
def _store_nvfp4(values, scale, outs, at, WIDTH: tl.constexpr):
    """Encodes words of one or two values, from `ll.unpack`. `at` indexes a row's words."""
    PER_WORD: tl.constexpr = len(values)
    # How many words share a block's scale.
    GROUP: tl.constexpr = nvfp4.BLOCK // PER_WORD
    shape: tl.constexpr = (at.shape[0] // GROUP, GROUP)
    first, last = values[0].to(tl.float32), values[PER_WORD - 1].to(tl.float32)
    magnitudes = tl.reshape(math.greatest(tl.abs(first), tl.abs(last)), shape)
    codes, factors = nvfp4.block_scale(magnitudes, scale, 1)
    factor = tl.reshape(tl.broadcast_to(factors[:, None], shape), at.shape)
    if PER_WORD == 2:
        byte = nvfp4.code(first, factor) | nvfp4.code(last, factor) << 4
    else:
        pairs = tl.reshape(nvfp4.code(first, factor) << at % 2 * 4, (at.shape[0] // 2, 2))
        byte = tl.reshape(tl.broadcast_to(tl.sum(pairs, 1)[:, None], pairs.shape), at.shape)
    is_real = at * PER_WORD < WIDTH
    tl.store(outs[0] + at * PER_WORD // 2, byte.to(tl.uint8), is_real)
    code = tl.reshape(tl.broadcast_to(codes[:, None], shape), at.shape)
    tl.store(outs[1] + at // GROUP, code, is_real & (at % GROUP == 0))


@triton.jit
def _blocks(source, at, count, BLOCKS: tl.constexpr, ALIGNED: tl.constexpr):
    """Loads BLOCKS consecutive blocks of 32-bit words. `at` indexes the words of the first."""
    words = ()
    for block in tl.static_range(BLOCKS):
        words += (ll.load_word(source, at + block * at.shape[0], count, ALIGNED),)
    return words


@triton.jit
def _narrowed(values, dtype: tl.constexpr, TARGET: tl.constexpr):
    results = ()
    for column in tl.static_range(len(values)):
        results += (math.narrowed(values[column], dtype, TARGET),)
    return results


@triton.jit
def _sum_partials(others, numbers, failed, status, rank, PARTS: tl.constexpr, TARGET: tl.constexpr):
    """Waits for the partial sums of squares of a row's programs, and returns (their sum, failed).

    These programs all run on this GPU. `others` holds the addresses of their regions, and `numbers`
    the flags to wait for. A program that has given up on a peer still publishes a partial sum: NaN.
    """
    lanes = ll.lanes_of(others.shape[0])
    partials, waiting, polls, checks, since, expiries = numbers, not failed, 0, 0, 0, 0
    while waiting:
        partials, is_here = ll.poll(others + ll.PARTIAL, numbers, lanes < PARTS, TARGET)
        waiting = tl.max(tl.where(is_here | (lanes >= PARTS), 0, 1)) != 0
        polls += 1
        if waiting & (polls == sync.POLLS_PER_CHECK):
            # Give up only after three timeouts. The awaited program may spend one timeout in each
            # of its two exchanges, and only that program can name the late peer.
            failed = sync.give_up(status, 0, 1 << rank, expiries == 3, TARGET)
            checks, since, _, expired = sync.check_status(status, lanes, checks, since, TARGET)
            checks, expiries = tl.where(expired, 0, checks), expiries + expired.to(tl.int32)
            waiting, polls = not failed, 0
    total = tl.sum(tl.where(lanes < PARTS, partials.to(tl.float32, bitcast=True), 0.0))
    return tl.where(failed, float("nan"), total), failed
