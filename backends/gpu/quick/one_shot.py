"""The kernel for small tensors: each rank pushes its values to all, and reduces all.

A fence and a flag would take longer than the rest of the call. So every four bytes travel with the
call's number in one eight-byte store, which arrives whole, and receivers poll the data itself.

Calls use two sets of cells in turn. A rank returns to a set only after its peers have begun the
call in between, and so have finished reading it.
"""

import triton
import triton.language as tl

from . import device_math as math
from . import device_sync as sync

#: For each program: its count of calls, and whether it has given up.
CONTROL_BYTES = tl.constexpr(128)
_CALLS, _FAILED = tl.constexpr(0), tl.constexpr(1)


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
    PER_WORD: tl.constexpr = 32 // dtype.primitive_bitwidth
    region = tl.program_id(0) * (CONTROL_BYTES + 2 * SIZE * CELL)
    at = (tl.program_id(0) * THREADS + tl.arange(0, THREADS)) * PER_WORD

    call, failed = state(buffers, region)
    word = load_word(source, at, count)
    first, second, failed = exchange(
        word, buffers, region, call + 1, failed, watch, rank, mode, CELL, dtype, EXTREMUM, TARGET
    )
    for column in tl.static_range(PER_WORD):
        result = math.finished(second if column else first, mode, SIZE, EXTREMUM, dtype)
        tl.store(out + at + column, result, at + column < count)


@triton.jit
def state(buffers, region):
    """How many exchanges this program has made, and whether it has given up."""
    control = (buffers[0] + region).to(tl.pointer_type(tl.int32))
    return tl.load(control + _CALLS), tl.load(control + _FAILED) != 0


@triton.jit
def exchange(
    word,
    buffers,
    region,
    call,
    failed,
    watch,
    rank,
    mode,
    CELL: tl.constexpr,
    dtype: tl.constexpr,
    EXTREMUM: tl.constexpr,
    TARGET: tl.constexpr,
):
    """The reductions of each word's first and second value, or NaN, and whether it has given up."""
    SIZE: tl.constexpr = len(buffers)
    control = (buffers[0] + region).to(tl.pointer_type(tl.int32))
    lanes = tl.arange(0, word.shape[0])
    cells = region + CONTROL_BYTES + (call & 1) * (SIZE * CELL) + 8 * tl.max_contiguous(lanes, 1)
    first, second = tl.zeros(word.shape, tl.float32), tl.zeros(word.shape, tl.float32)
    if not failed:
        message = call.to(tl.int64) << 32 | word.to(tl.uint32, bitcast=True).to(tl.int64)
        for turn in tl.static_range(1, SIZE):
            there = (buffers[turn] + cells + rank * CELL).to(tl.pointer_type(tl.int64))
            tl.store(there, message, cache_modifier=".wt")

        waiting, polls, looks, since, gone, expired = True, 0, 0, 0, 0, False
        while waiting & (not failed):
            first, second, absent = _tree(
                word, buffers[0] + cells, call, rank, mode, 0, SIZE, CELL, dtype, EXTREMUM, TARGET
            )
            waiting = tl.max(absent) != 0
            polls += 1
            if waiting & (polls == sync.POLLS_PER_LOOK):
                polls = 0
                behind = tl.reduce(absent, 0, _either)
                failed = sync.give_up(watch, behind & gone, behind, expired, TARGET)
                looks, since, gone, expired = sync.look(watch, lanes, looks, since, TARGET)
        tl.store(control + _CALLS, call)
        if failed:
            tl.store(control + _FAILED, 1)
    return tl.where(failed, float("nan"), first), tl.where(failed, float("nan"), second), failed


@triton.jit
def _tree(
    own,
    inbox,
    call,
    rank,
    mode,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    CELL: tl.constexpr,
    dtype: tl.constexpr,
    EXTREMUM: tl.constexpr,
    TARGET: tl.constexpr,
):
    """Reduces COUNT ranks from FIRST on, in the canonical order, and says which are not here."""
    if COUNT == 1:
        cell = (inbox + FIRST * CELL).to(tl.pointer_type(tl.int64))
        message = sync.load_fresh(cell, None, TARGET)
        absent = tl.where(((message >> 32).to(tl.int32) != call) & (rank != FIRST), 1 << FIRST, 0)
        first, second = unpack(tl.where(rank == FIRST, own, message.to(tl.int32)), dtype)
    else:
        HALF: tl.constexpr = 4 if COUNT > 4 else 2 if COUNT > 2 else 1
        left = _tree(own, inbox, call, rank, mode, FIRST, HALF, CELL, dtype, EXTREMUM, TARGET)
        right = _tree(
            own, inbox, call, rank, mode, FIRST + HALF, COUNT - HALF, CELL, dtype, EXTREMUM, TARGET
        )
        first = math.combine(left[0], right[0], mode, EXTREMUM)
        second = math.combine(left[1], right[1], mode, EXTREMUM)
        absent = left[2] | right[2]
    return first, second, absent


@triton.jit
def load_word(source, at, count):
    first = tl.load(source + at, at < count, 0)
    if first.dtype == tl.float32:
        word = first.to(tl.int32, bitcast=True)
    else:
        second = tl.load(source + at + 1, at + 1 < count, 0)
        low, high = first.to(tl.uint16, bitcast=True), second.to(tl.uint16, bitcast=True)
        word = low.to(tl.int32) | high.to(tl.int32) << 16
    return word


@triton.jit
def unpack(word, dtype: tl.constexpr):
    if dtype == tl.float32:
        first = word.to(tl.float32, bitcast=True)
        second = first
    else:
        first = word.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        second = (word >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return first, second


@triton.jit
def _either(left, right):
    return left | right
