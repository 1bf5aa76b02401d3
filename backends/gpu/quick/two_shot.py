"""The kernel for large tensors: each rank reduces the spans that it owns, and shares the results.

A program works in rounds, short enough for the buffers to stay in cache. It pushes each peer that
peer's part of the round, and raises its flag there. When its peers' flags are up, it reduces its
own part into its own buffer, and raises the flags again. When they are up again, it fetches the
peers' results.

Each rank's buffer has, for every program, a cell for each sender and one for the result, at places
that no call's size or codec moves. One set is enough: a cell is written again only after its
readers have raised the flag of the other phase.
"""

import triton
import triton.language as tl

from accel.tensors import codecs

from ..common import device_math as math
from ..common.device_math import ROW
from ..ipc import device_sync as sync

_SPAN = tl.constexpr(codecs.SPAN)
#: For each program: a flag per sender, its own count of steps, and whether it has given up.
CONTROL_BYTES = tl.constexpr(128)
_STEPS, _FAILED = tl.constexpr(16), tl.constexpr(17)


@triton.jit(do_not_specialize=["rank", "mode"])
def two_shot(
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
    BITS: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    CELL: tl.constexpr,
):
    """`buffers` starts with this rank's and goes round. BITS is 0 if the call is lossless.

    In a round, each rank owns up to TILES tiles of TILE values, which fit in CELL bytes.
    """
    SIZE: tl.constexpr = len(buffers)
    dtype: tl.constexpr = source.dtype.element_ty
    TILE_BYTES: tl.constexpr = TILE * (2 * BITS + 1 if BITS else 2 * dtype.primitive_bitwidth) // 16
    tl.static_assert(TILES * TILE_BYTES <= CELL)
    region = tl.program_id(0) * (CONTROL_BYTES + (SIZE + 1) * CELL)
    cells = region + CONTROL_BYTES

    lanes = tl.arange(0, THREADS)
    is_peer = (lanes < SIZE) & (lanes != rank)
    my_flags = buffers[0] + region + 4 * lanes
    their_flags = tl.zeros_like(my_flags)
    for turn in tl.static_range(1, SIZE):
        there = buffers[turn] + region + 4 * rank
        their_flags = tl.where(lanes == (rank + turn) % SIZE, there, their_flags)
    control = (buffers[0] + region).to(tl.pointer_type(tl.int32))
    step, healthy = tl.load(control + _STEPS), tl.load(control + _FAILED) == 0

    # A short last block is filled with the last value, which does not widen its range.
    filler = tl.load(source + count - 1)
    STRIDE: tl.constexpr = SIZE * TILE
    # Rounds are as few as the cells allow, and then as short as can be, so that all programs work.
    share = tl.cdiv(count, STRIDE * tl.num_programs(0))
    length = tl.cdiv(share, tl.cdiv(share, TILES)) * STRIDE
    # Addresses hoisted out of this loop would not fit in the registers.
    first, stride = tl.program_id(0) * length, tl.num_programs(0) * length
    for start in tl.range(first, count, stride, disable_licm=True):
        tiles = tl.cdiv(tl.minimum(length, count - start), STRIDE)
        if healthy:
            for tile in range(tiles):
                parts = ()
                for turn in tl.static_range(1, SIZE):
                    at = _indices(start + tile * STRIDE, (rank + turn) % SIZE, TILE, SIZE)
                    parts += (_load(source, at, count, filler),)
                for turn in tl.static_range(1, SIZE):
                    cell = _part_cell(rank, SIZE - turn, BITS) * CELL + tile * TILE_BYTES
                    _send(buffers[turn] + cells + cell, parts[turn - 1], BITS)
            sync.store_release(their_flags, step + 1, is_peer, TARGET)
            healthy = sync.wait(my_flags, step + 1, lanes, is_peer, status, TARGET)

        if healthy:
            for tile in range(tiles):
                at = _indices(start + tile * STRIDE, rank, TILE, SIZE)
                own = _load(source, at, count, filler)
                inbox = buffers[0] + cells + tile * TILE_BYTES
                outbox = inbox + _result_cell(1 - rank, SIZE, BITS) * CELL
                if BITS:
                    result = _reduce_lossy(own, inbox, outbox, mode, SIZE, CELL, BITS)
                    result = math.narrowed(result, dtype, TARGET)
                else:
                    total = _tree(own, inbox, rank, mode, 0, SIZE, CELL, EXTREMUM)
                    result = math.finished(total, mode, SIZE, EXTREMUM, dtype)
                    _send(outbox, result, BITS)
                _store(out, at, count, result)
            sync.store_release(their_flags, step + 2, is_peer, TARGET)
            healthy = sync.wait(my_flags, step + 2, lanes, is_peer, status, TARGET)

        if healthy:
            for tile in range(tiles):
                cell = cells + _result_cell(rank, SIZE, BITS) * CELL + tile * TILE_BYTES
                results = ()
                for turn in tl.static_range(1, SIZE):
                    results += (_fetch(buffers[turn] + cell, dtype, TILE, BITS, TARGET),)
                for turn in tl.static_range(1, SIZE):
                    at = _indices(start + tile * STRIDE, (rank + turn) % SIZE, TILE, SIZE)
                    _store(out, at, count, results[turn - 1])
            tl.debug_barrier()
            step += 2
        else:
            for spoiled in range(start, start + tiles * STRIDE, THREADS):
                tl.store(out + spoiled + lanes, float("nan"), spoiled + lanes < count)

    tl.store(control + _STEPS, step)
    if not healthy:
        tl.store(control + _FAILED, 1)


@triton.jit
def _part_cell(sender, senders_turn, BITS: tl.constexpr):
    """In the order in which the owner adds them, so that it reads at constant offsets."""
    return senders_turn if BITS else sender


@triton.jit
def _result_cell(reader, SIZE: tl.constexpr, BITS: tl.constexpr):
    """A lone peer is answered in the cell that it wrote, which halves the memory in use."""
    return _part_cell(reader, 1, BITS) if SIZE == 2 else SIZE


@triton.jit
def _reduce_lossy(
    own, inbox, outbox, mode, SIZE: tl.constexpr, CELL: tl.constexpr, BITS: tl.constexpr
):
    """Returns what the peers will decode, so that all ranks have the same bits."""
    total = own.to(tl.float32)
    for turn in tl.static_range(1, SIZE):
        total += math.load_decoded(inbox + turn * CELL, own.shape[0], BITS)
    levels, header = math.quantize(math.divided(total, mode, SIZE), BITS)
    math.store_packed(outbox, levels, header, BITS)
    return math.dequantize(levels, header)


@triton.jit
def _tree(
    own,
    inbox,
    rank,
    mode,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    CELL: tl.constexpr,
    EXTREMUM: tl.constexpr,
):
    """Reduces COUNT ranks from FIRST on, in the canonical order."""
    if COUNT == 1:
        pointers = _plain(inbox + FIRST * CELL, own.dtype, own.numel)
        total = tl.load(pointers, rank != FIRST, own).to(tl.float32)
    else:
        HALF: tl.constexpr = 4 if COUNT > 4 else 2 if COUNT > 2 else 1
        left = _tree(own, inbox, rank, mode, FIRST, HALF, CELL, EXTREMUM)
        right = _tree(own, inbox, rank, mode, FIRST + HALF, COUNT - HALF, CELL, EXTREMUM)
        total = math.combine(left, right, mode, EXTREMUM)
    return total


@triton.jit
def _send(cell, values, BITS: tl.constexpr):
    if BITS:
        levels, header = math.quantize(values.to(tl.float32), BITS)
        math.store_packed(cell, levels, header, BITS)
    else:
        tl.store(_plain(cell, values.dtype, values.numel), values)


@triton.jit
def _fetch(cell, dtype: tl.constexpr, TILE: tl.constexpr, BITS: tl.constexpr, TARGET: tl.constexpr):
    if BITS:
        values = math.narrowed(math.load_decoded(cell, TILE // ROW, BITS), dtype, TARGET)
    else:
        values = tl.load(_plain(cell, dtype, TILE))
    return values


@triton.jit
def _plain(cell, dtype: tl.constexpr, TILE: tl.constexpr):
    first = tl.multiple_of(cell.to(tl.pointer_type(dtype)), 16)
    return first + tl.arange(0, TILE // ROW)[:, None] * ROW + tl.arange(0, ROW)[None, :]


@triton.jit
def _indices(start, owner, TILE: tl.constexpr, SIZE: tl.constexpr):
    """Of a tile's values: the owner's spans from `start` on."""
    rows = tl.arange(0, TILE // ROW) * ROW
    firsts = start + owner * _SPAN + rows // _SPAN * (SIZE * _SPAN) + rows % _SPAN
    return tl.multiple_of(firsts, ROW)[:, None] + tl.arange(0, ROW)[None, :]


# The tensor passes through once, and must not push the buffers out of the cache.


@triton.jit
def _load(source, at, count, filler):
    return tl.load(source + at, at < count, filler, eviction_policy="evict_first")


@triton.jit
def _store(out, at, count, values):
    tl.store(out + at, values, at < count, eviction_policy="evict_first")
