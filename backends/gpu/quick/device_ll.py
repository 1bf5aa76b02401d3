"""The LL (low-latency) protocol: Triton functions that exchange small data without a fence.

A fence followed by a flag would take longer than the rest of a small all-reduce. So, as in NCCL's
LL protocol, each word (4 bytes of data) is sent together with a 4-byte flag in one 8-byte store,
which arrives atomically. The flag is the exchange's sequence number. The receiver polls the data
itself until the flag matches.

Each program has a region in every rank's buffer: CONTROL_BYTES of state, then two sets of slots. A
set has one slot of SLOT bytes for each sender. Successive exchanges alternate between the two sets.
A rank reuses a set only after its peers have started the exchange in between, which proves that
they have finished reading that set.
"""

import triton
import triton.language as tl

from ..common import device_math as math
from ..ipc import device_sync as sync

#: The size of the state at the start of a region. Byte 0 holds the program's count of exchanges,
#: and byte _FAILED whether it has given up. At byte PARTIAL, the fused norm kernel publishes a
#: partial sum of squares to the other programs on the same GPU.
CONTROL_BYTES = tl.constexpr(128)
_FAILED, PARTIAL = tl.constexpr(4), tl.constexpr(8)
_MAX_PEEKS = tl.constexpr(64)


@triton.jit
def region_of(program, SIZE: tl.constexpr, SLOT: tl.constexpr):
    """Returns the byte offset of the part of a buffer that the Triton program `program` uses."""
    return program * (CONTROL_BYTES + 2 * SIZE * SLOT)


@triton.jit
def state(control):
    """Returns (exchanges so far, whether it has given up) for one program, read from `control`."""
    return tl.load(_word_at(control)), tl.load(_word_at(control + _FAILED)) != 0


@triton.jit
def save(control, number, failed):
    """Stores the state that `state` loads in the next launch. A failure is never cleared."""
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
    SLOT: tl.constexpr,
    TARGET: tl.constexpr,
):
    """Sends a block of 32-bit words to each peer, and spins until a block has arrived from each.

    `buffers[i]` is the buffer of rank `(rank + i) % SIZE`, and `words[i]` is the block for that
    rank. `region` is this program's offset in each buffer, and `number` is the sequence number.

    Returns (blocks, failed), with one block per sender in rank order, including this rank's own.
    The wait is bounded as device_sync.py describes. If it gives up, or `failed` was already true,
    `failed` is true and all blocks are NaN. A program that has failed sends nothing.

    With PEEKS, the program first polls only the last word from each peer. This is for launches with
    so many programs that polling whole slots would slow down the senders.
    """
    SIZE: tl.constexpr = len(buffers)
    lanes = lanes_of(words[0].shape[0])
    inbox = region + CONTROL_BYTES + (number & 1) * (SIZE * SLOT)
    slots = inbox + 8 * lanes
    for distance in tl.static_range(1, SIZE):
        there = buffers[distance] + slots + rank * SLOT
        if TARGET == "hip":
            if not failed:
                _store_on_amd(there, _message(words[distance], number))
        else:
            send(there, words[distance], number, not failed)

    if PEEKS:
        _wait_for_last_words(
            buffers[0] + inbox + 8 * (lanes.shape[0] - 1), number, rank, SIZE, SLOT, TARGET
        )
    received = words
    waiting, polls, checks, since, gone, expired = not failed, 0, 0, 0, 0, False
    while waiting:
        received, absent = (), tl.zeros(lanes.shape, tl.int32)
        if TARGET == "hip":
            messages = _load_slots_on_amd(buffers[0] + slots, SIZE, SLOT)
        for sender in tl.static_range(SIZE):
            # Masking out this rank's own slot saves traffic, but the compiler may then serialise
            # the loads. So the mask is used only with PEEKS.
            is_read = (rank != sender) if PEEKS else None
            if TARGET == "hip":
                word, is_here = _opened(messages[sender], number)
            else:
                word, is_here = poll(buffers[0] + slots + sender * SLOT, number, is_read, TARGET)
            received += (word,)
            absent |= tl.where(is_here, 0, 1 << sender)
        absent &= ~(1 << rank)
        waiting = tl.max(absent) != 0
        polls += 1
        if waiting & (polls == sync.POLLS_PER_CHECK):
            behind = tl.reduce(absent, 0, _either)
            failed = sync.give_up(status, behind & gone, behind, expired, TARGET)
            checks, since, gone, expired = sync.check_status(status, lanes, checks, since, TARGET)
            waiting, polls = not failed, 0

    found = ()
    for sender in tl.static_range(SIZE):
        word = tl.where(rank == sender, words[0], received[sender])
        found += (tl.where(failed, -1, word),)  # all bits set is NaN in every float dtype
    return found, failed


@triton.jit
def _wait_for_last_words(
    first, number, rank, SIZE: tl.constexpr, SLOT: tl.constexpr, TARGET: tl.constexpr
):
    """Polls the last word of each peer's slot until all have arrived, at most _MAX_PEEKS times.

    This only reduces memory traffic. Words can arrive in any order, so the caller must still check
    the flag of every word.
    """
    senders, peeks = lanes_of(32), 0
    is_peer = (senders < SIZE) & (senders != rank)
    while peeks < _MAX_PEEKS:
        _, is_here = poll(first + senders * SLOT, number, is_peer, TARGET)
        peeks += tl.where(tl.max(tl.where(is_peer & ~is_here, 1, 0)) == 0, _MAX_PEEKS, 1)


@triton.jit
def lanes_of(COUNT: tl.constexpr):
    """Returns the indices 0 to COUNT - 1, with a hint that stops Triton from vectorising."""
    # Vectorised accesses would move words between threads, through shared memory.
    return tl.max_contiguous(tl.arange(0, COUNT), 1)


@triton.jit
def send(address, word, number, mask):
    """Writes `word` and the flag `number` to `address` in one 8-byte write-through store."""
    message = _message(word, number)
    tl.store(address.to(tl.pointer_type(tl.int64)), message, mask, cache_modifier=".wt")


@triton.jit
def poll(address, number, mask, TARGET: tl.constexpr):
    """Reads `address` once. Returns the word there, and whether its flag equals `number`."""
    return _opened(sync.load_fresh(address.to(tl.pointer_type(tl.int64)), mask, TARGET), number)


@triton.jit
def _message(word, number):
    return number.to(tl.int64) << 32 | word.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _opened(message, number):
    return message.to(tl.int32), (message >> 32).to(tl.int32) == number


# For AMD GPUs, the compiler waits after each uncached load or store, so a program would pay the
# round trips to its peers one after another. These are the same instructions without those waits.


@triton.jit
def _store_on_amd(address, message):
    code: tl.constexpr = "global_store_dwordx2 $1, $2, off sc0 sc1"
    tl.inline_asm_elementwise(code, "=v,v,v", [address, message], tl.int32, False, 1)


@triton.jit
def _load_slots_on_amd(first, SIZE: tl.constexpr, SLOT: tl.constexpr):
    addresses = ()
    for sender in tl.static_range(SIZE):
        addresses += (first + sender * SLOT,)
    kinds: tl.constexpr = _load_kinds(SIZE)
    return tl.inline_asm_elementwise(_loads(SIZE), _load_operands(SIZE), addresses, kinds, False, 1)


@triton.constexpr_function
def _loads(count):
    loads = [f"global_load_dwordx2 ${at}, ${count + at}, off sc0 sc1" for at in range(count)]
    return "\n\t".join([*loads, "s_waitcnt vmcnt(0)"])


@triton.constexpr_function
def _load_operands(count):
    return ",".join(["=&v"] * count + ["v"] * count)


@triton.constexpr_function
def _load_kinds(count):
    return (tl.int64,) * count


@triton.jit
def reduced(words, dtype: tl.constexpr, mode, EXTREMUM: tl.constexpr):
    """Reduces the ranks' 32-bit `words` elementwise, in the fixed pairwise order of `math.tree`.

    Returns a tuple of float32 tensors, as `unpack` does.
    """
    results = ()
    for column in tl.static_range(32 // dtype.primitive_bitwidth):
        values = ()
        for sender in tl.static_range(len(words)):
            values += (unpack(words[sender], dtype)[column],)
        results += (math.tree(values, 0, len(words), mode, EXTREMUM),)
    return results


@triton.jit
def unpack(word, dtype: tl.constexpr):
    """Splits each 32-bit word into its `dtype` values: one float32, or two 16-bit floats.

    Returns a tuple with one float32 tensor for each position in the word.
    """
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
    """Packs a tuple of one or two values into an int32, with the first value in the low bits."""
    BITS: tl.constexpr = values[0].dtype.primitive_bitwidth
    part: tl.constexpr = tl.uint32 if BITS == 32 else tl.uint16 if BITS == 16 else tl.uint8
    word = values[0].to(part, bitcast=True).to(tl.int32)
    if len(values) == 2:
        word |= values[1].to(part, bitcast=True).to(tl.int32) << BITS
    return word


@triton.jit
def load_word(source, at, count, ALIGNED: tl.constexpr):
    """Loads 32-bit words from `source`, a tensor of `count` values. `at` counts in words.

    Values past the end read as zero. ALIGNED promises that `source` starts and ends on a 4-byte
    boundary, so that each word takes a single load.
    """
    PER_WORD: tl.constexpr = 32 // source.dtype.element_ty.primitive_bitwidth
    if ALIGNED:
        word = tl.load(source.to(tl.pointer_type(tl.int32)) + at, at * PER_WORD < count, 0)
    else:
        values = ()
        for column in tl.static_range(PER_WORD):
            values += (tl.load(source + at * PER_WORD + column, at * PER_WORD + column < count, 0),)
        word = pack(values)
    return word


@triton.jit
def store_word(out, at, count, values, ALIGNED: tl.constexpr):
    """Stores `values`, a tuple like the result of `unpack`, in `out`. `at` counts in words."""
    PER_WORD: tl.constexpr = len(values)
    if ALIGNED and PER_WORD == 2:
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
