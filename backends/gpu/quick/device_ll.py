"""How the programs of different GPUs exchange a few values, without a fence.

A fence and a flag would take longer than the rest of a small call. So every four bytes, a word,
travel with the exchange's number in one eight-byte store, which arrives whole, and receivers poll
the data itself.

Exchanges use two sets of cells in turn. A rank returns to a set only after its peers have begun the
exchange in between, and so have finished reading it.
"""

import triton
import triton.language as tl

from ..common import device_math as math
from ..ipc import device_sync as sync

#: For each program: its count of exchanges, whether it has given up, and a note for other programs.
CONTROL_BYTES = tl.constexpr(128)
_FAILED, NOTE = tl.constexpr(4), tl.constexpr(8)
_MOST_PEEKS = tl.constexpr(64)


@triton.jit
def region_of(program, SIZE: tl.constexpr, CELL: tl.constexpr):
    return program * (CONTROL_BYTES + 2 * SIZE * CELL)


@triton.jit
def state(control):
    """How many exchanges a program has made, and whether it has given up."""
    return tl.load(_word_at(control)), tl.load(_word_at(control + _FAILED)) != 0


@triton.jit
def save(control, number, failed):
    tl.store(_word_at(control), number)
    tl.store(_word_at(control + _FAILED), 1, failed)


@triton.jit
def exchange(
    words,
    buffers,
    region,
    number,
    failed,
    status,
    rank,
    PEEKS: tl.constexpr,
    CELL: tl.constexpr,
    TARGET: tl.constexpr,
):
    """Returns what each rank has sent, in the ranks' order, and whether this has given up.

    `buffers` starts with this rank's and goes round, and `words` has a block for each. PEEKS is
    for so many programs that reading all cells again and again would hold up the senders.
    """
    SIZE: tl.constexpr = len(buffers)
    lanes = lanes_of(words[0].shape[0])
    inbox = region + CONTROL_BYTES + (number & 1) * (SIZE * CELL)
    cells = inbox + 8 * lanes
    for turn in tl.static_range(1, SIZE):
        send(buffers[turn] + cells + rank * CELL, words[turn], number, not failed)

    if PEEKS:
        _wait_for_last_words(
            buffers[0] + inbox + 8 * (lanes.shape[0] - 1), number, rank, SIZE, CELL, TARGET
        )
    received = words
    waiting, polls, looks, since, gone, expired = not failed, 0, 0, 0, 0, False
    while waiting:
        received, absent = (), tl.zeros(lanes.shape, tl.int32)
        for sender in tl.static_range(SIZE):
            # A mask saves traffic, but the compiler may then let one load wait for another.
            is_read = (rank != sender) if PEEKS else None
            word, is_here = poll(buffers[0] + cells + sender * CELL, number, is_read, TARGET)
            received += (word,)
            absent |= tl.where(is_here, 0, 1 << sender)
        absent &= ~(1 << rank)
        waiting = tl.max(absent) != 0
        polls += 1
        if waiting & (polls == sync.POLLS_PER_LOOK):
            behind = tl.reduce(absent, 0, _either)
            failed = sync.give_up(status, behind & gone, behind, expired, TARGET)
            looks, since, gone, expired = sync.look(status, lanes, looks, since, TARGET)
            waiting, polls = not failed, 0

    found = ()
    for sender in tl.static_range(SIZE):
        word = tl.where(rank == sender, words[0], received[sender])
        found += (tl.where(failed, -1, word),)  # NaN, in any dtype
    return found, failed


@triton.jit
def _wait_for_last_words(
    first, number, rank, SIZE: tl.constexpr, CELL: tl.constexpr, TARGET: tl.constexpr
):
    """For a short while. It proves nothing, and only spares reads."""
    senders, peeks = lanes_of(32), 0
    is_peer = (senders < SIZE) & (senders != rank)
    while peeks < _MOST_PEEKS:
        _, is_here = poll(first + senders * CELL, number, is_peer, TARGET)
        peeks += tl.where(tl.max(tl.where(is_peer & ~is_here, 1, 0)) == 0, _MOST_PEEKS, 1)


@triton.jit
def lanes_of(COUNT: tl.constexpr):
    # Wider accesses would move words between threads, through shared memory.
    return tl.max_contiguous(tl.arange(0, COUNT), 1)


@triton.jit
def send(address, word, number, mask):
    message = number.to(tl.int64) << 32 | word.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(address.to(tl.pointer_type(tl.int64)), message, mask, cache_modifier=".wt")


@triton.jit
def poll(address, number, mask, TARGET: tl.constexpr):
    """A word, and whether it is that of exchange `number`."""
    message = sync.load_fresh(address.to(tl.pointer_type(tl.int64)), mask, TARGET)
    return message.to(tl.int32), (message >> 32).to(tl.int32) == number


@triton.jit
def reduced(words, dtype: tl.constexpr, mode, EXTREMUM: tl.constexpr):
    """For each of a word's values, its reduction over the ranks."""
    results = ()
    for column in tl.static_range(32 // dtype.primitive_bitwidth):
        values = ()
        for sender in tl.static_range(len(words)):
            values += (unpack(words[sender], dtype)[column],)
        results += (math.tree(values, 0, len(words), mode, EXTREMUM),)
    return results


@triton.jit
def unpack(word, dtype: tl.constexpr):
    """A word's one or two values, as float32."""
    if dtype == tl.float32:
        values = (word.to(tl.float32, bitcast=True),)
    else:
        low, high = word.to(tl.int16), (word >> 16).to(tl.int16)
        values = (
            low.to(dtype, bitcast=True).to(tl.float32),
            high.to(dtype, bitcast=True).to(tl.float32),
        )
    return values


@triton.jit
def pack(values):
    """One or two values as an integer of their joint size."""
    BITS: tl.constexpr = values[0].dtype.primitive_bitwidth
    part: tl.constexpr = tl.uint32 if BITS == 32 else tl.uint16 if BITS == 16 else tl.uint8
    word = values[0].to(part, bitcast=True).to(tl.int32)
    if len(values) == 2:
        word |= values[1].to(part, bitcast=True).to(tl.int32) << BITS
    return word


@triton.jit
def load_word(source, at, count, WHOLE: tl.constexpr):
    """`at` counts words, and `count` values. With WHOLE, both ends of `source` are a word's."""
    PER_WORD: tl.constexpr = 32 // source.dtype.element_ty.primitive_bitwidth
    if WHOLE:
        word = tl.load(source.to(tl.pointer_type(tl.int32)) + at, at * PER_WORD < count, 0)
    else:
        values = ()
        for column in tl.static_range(PER_WORD):
            values += (tl.load(source + at * PER_WORD + column, at * PER_WORD + column < count, 0),)
        word = pack(values)
    return word


@triton.jit
def store_word(out, at, count, values, WHOLE: tl.constexpr):
    PER_WORD: tl.constexpr = len(values)
    if WHOLE and PER_WORD == 2:
        pair: tl.constexpr = tl.int32 if values[0].dtype.primitive_bitwidth == 16 else tl.int16
        tl.store(out.to(tl.pointer_type(pair)) + at, pack(values).to(pair), 2 * at < count)
    else:
        for column in tl.static_range(PER_WORD):
            tl.store(out + at * PER_WORD + column, values[column], at * PER_WORD + column < count)


@triton.jit
def _word_at(address):
    return address.to(tl.pointer_type(tl.int32))


@triton.jit
def _either(left, right):
    return left | right
