"""An all-reduce, a residual add, an RMSNorm and its quantisation in one kernel.

One processor would be slow to move a row, so PARTS programs share it, and then add up their sums of
squares. Every rank norms every row: their residuals and weights need not be the same.
"""

import triton
import triton.language as tl

from ..common import device_math as math
from ..ipc import device_sync as sync
from . import device_ll as ll


@triton.jit(do_not_specialize=["rank"])
def add_rms_norm(
    source,
    residual,
    weight,
    scale,
    out,
    total,
    eps,
    buffers,
    status,
    rank,
    WIDTH: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    MOST: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WORDS: tl.constexpr,
    PEEKS: tl.constexpr,
    WHOLE: tl.constexpr,
    CELL: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
    THREADS: tl.constexpr,
    TARGET: tl.constexpr,
):
    """A part has BLOCKS blocks of WORDS words. With a scale, `out` saturates at MOST.

    With one block, every rank sums it. Otherwise each sums one, and sends that to the others.
    """
    SIZE: tl.constexpr = len(buffers)
    dtype: tl.constexpr = source.dtype.element_ty
    program = tl.program_id(0)
    part, start = program % PARTS, program // PARTS * WIDTH
    region, at = ll.region_of(program, SIZE, CELL), part * BLOCKS * WORDS + ll.lanes_of(WORDS)
    lanes = ll.lanes_of(64 if PARTS > THREADS else THREADS)
    others = buffers[0] + ll.region_of(program - part + lanes, SIZE, CELL)
    if STARTS_EARLY:
        tl.extra.cuda.gdc_wait()

    # All loads come first, so that their times overlap.
    number, failed = ll.state(buffers[0] + region)
    if BLOCKS == 1:
        words = _blocks(source + start, at, WIDTH, 1, WHOLE) * SIZE
    else:
        words = ()
        for turn in tl.static_range(SIZE):
            theirs = at + (rank + turn) % SIZE * WORDS
            words += (ll.load_word(source + start, theirs, WIDTH, WHOLE),)
    if PARTS > 1:
        # A program saves its count only when it has the others' notes, so after they have read it.
        numbers = tl.load(others.to(tl.pointer_type(tl.int32)), lanes < PARTS, 0)
    if residual is not None:
        addends = _blocks(residual + start, at, WIDTH, BLOCKS, WHOLE)
    weights = _blocks(weight, at, WIDTH, BLOCKS, WHOLE)
    if scale is not None:
        divisor = tl.load(scale)

    last = number + 1
    words, failed = ll.exchange(
        words, buffers, region, last, failed, status, rank, PEEKS, CELL, TARGET
    )
    sums = (ll.pack(_narrowed(ll.reduced(words, dtype, 0, False), dtype, TARGET)),)
    if BLOCKS > 1:
        last, words = last + 1, sums * SIZE
        sums, failed = ll.exchange(
            words, buffers, region, last, failed, status, rank, PEEKS, CELL, TARGET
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
        note = square.to(tl.int32, bitcast=True)
        ll.send(buffers[0] + region + ll.NOTE, note, number + 1, None)
    for block in tl.static_range(BLOCKS):
        values = _narrowed(totals[block], dtype, TARGET)
        ll.store_word(total + start, at + block * WORDS, WIDTH, values, WHOLE)
    if PARTS > 1:
        square, failed = _sum_of_notes(others, numbers + 1, failed, status, rank, PARTS, TARGET)
    ll.save(buffers[0] + region, last, failed)

    mean = square * (1.0 / WIDTH) + eps
    lift = tl.where(mean < 2.0**-100, 2.0**16, 1.0)  # rsqrt takes a subnormal for zero
    factor = tl.rsqrt(mean * lift * lift) * lift
    for block in tl.static_range(BLOCKS):
        results = ()
        for column in tl.static_range(len(totals[block])):
            normed = totals[block][column] * factor
            if ROUNDS_FIRST:
                normed = normed.to(dtype).to(tl.float32)
            normed *= ll.unpack(weights[block], dtype)[column]
            result = math.narrowed(normed, dtype, TARGET)
            if scale is not None:
                result = math.float8(result, divisor, MOST, out.dtype.element_ty)
            results += (result,)
        ll.store_word(out + start, at + block * WORDS, WIDTH, results, WHOLE)


@triton.jit
def _blocks(source, at, count, BLOCKS: tl.constexpr, WHOLE: tl.constexpr):
    words = ()
    for block in tl.static_range(BLOCKS):
        words += (ll.load_word(source, at + block * at.shape[0], count, WHOLE),)
    return words


@triton.jit
def _narrowed(values, dtype: tl.constexpr, TARGET: tl.constexpr):
    results = ()
    for column in tl.static_range(len(values)):
        results += (math.narrowed(values[column], dtype, TARGET),)
    return results


@triton.jit
def _sum_of_notes(others, numbers, failed, status, rank, PARTS: tl.constexpr, TARGET: tl.constexpr):
    """Of the row's programs on this GPU. One that gives up on a peer still leaves a note: NaN."""
    lanes = ll.lanes_of(others.shape[0])
    notes, waiting, polls, looks, since, expiries = numbers, not failed, 0, 0, 0, 0
    while waiting:
        notes, is_here = ll.poll(others + ll.NOTE, numbers, lanes < PARTS, TARGET)
        waiting = tl.max(tl.where(is_here | (lanes >= PARTS), 0, 1)) != 0
        polls += 1
        if waiting & (polls == sync.POLLS_PER_LOOK):
            # The other program may use up its patience twice, and is the one to name a peer.
            failed = sync.give_up(status, 0, 1 << rank, expiries == 3, TARGET)
            looks, since, _, expired = sync.look(status, lanes, looks, since, TARGET)
            looks, expiries = tl.where(expired, 0, looks), expiries + expired.to(tl.int32)
            waiting, polls = not failed, 0
    total = tl.sum(tl.where(lanes < PARTS, notes.to(tl.float32, bitcast=True), 0.0))
    return tl.where(failed, float("nan"), total), failed
