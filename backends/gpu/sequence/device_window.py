"""The kernels that pace transfers through the windows. The copies themselves are the driver's."""

import triton
import triton.language as tl

from ..common import device_math as math
from ..ipc import device_sync as sync

#: Before a window's cells: a flag per rank, the count of steps, and a verdict from any rank.
CONTROL_BYTES = tl.constexpr(4096)
_STEPS, _FAILURE = tl.constexpr(16), tl.constexpr(17)
_LOST_BITS, _LATE_SHIFT = tl.constexpr(0xFF), tl.constexpr(8)
_FAR_AHEAD = tl.constexpr(1 << 30)


@triton.jit(do_not_specialize=["rank", "leaves"])
def barrier(buffers, status, rank, leaves, THREADS: tl.constexpr, TARGET: tl.constexpr):
    """A barrier between the ranks' streams. `buffers` are in the ranks' order.

    A rank that gives up, or `leaves` a pass, goes on to overwrite its cells. So it first tells the
    peers why, and then lets them past all further meetings.
    """
    SIZE: tl.constexpr = len(buffers)
    lanes = tl.arange(0, THREADS)
    is_peer = (lanes < SIZE) & (lanes != rank)
    theirs = tl.zeros((THREADS,), tl.int64)
    for other in tl.static_range(SIZE):
        theirs = tl.where(lanes == other, buffers[other], theirs)
    own = tl.sum(tl.where(lanes == rank, theirs, 0))
    steps = own.to(tl.pointer_type(tl.int32)) + _STEPS
    step = tl.load(steps) + 1

    failure = _failure(own, lanes, TARGET) | leaves << rank
    if failure == 0:
        sync.store_release(theirs + 4 * rank, step, is_peer, TARGET)
        if not sync.wait(own + 4 * lanes, step, lanes, is_peer, status, TARGET):
            lost, late = sync.failure(status, lanes, TARGET)
            failure = lost | late << _LATE_SHIFT
        tl.store(steps, step)
    if failure != 0:
        sync.store_release(theirs + 4 * _FAILURE, failure, lanes < SIZE, TARGET)
        sync.store_release(theirs + 4 * rank, step + _FAR_AHEAD, is_peer, TARGET)


@triton.jit(do_not_specialize=["result", "nbytes"])
def spoil(result, nbytes, own, status, THREADS: tl.constexpr, TARGET: tl.constexpr):
    """Fills a result with NaN, in any dtype, if some rank has given up."""
    lanes = tl.arange(0, THREADS)
    failure = _failure(own.to(tl.int64), lanes, TARGET)
    if failure != 0:
        sync.give_up(status, failure & _LOST_BITS, failure >> _LATE_SHIFT, True, TARGET)
        halves = result.to(tl.int64).to(tl.pointer_type(tl.int16))
        count = nbytes.to(tl.int64) // 2
        for start in range(0, count, THREADS):
            tl.store(halves + start + lanes, -1, start + lanes < count)


@triton.jit
def add(addends, out, count, SIZE: tl.constexpr, TILE: tl.constexpr):
    """`addends` has `count` values from each rank."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    wide: tl.constexpr = tl.float64 if addends.dtype.element_ty == tl.float64 else tl.float32
    values = ()
    for sender in tl.static_range(SIZE):
        values += (tl.load(addends + sender * tl.cast(count, tl.int64) + at, at < count).to(wide),)
    total = math.tree(values, 0, SIZE, 0, False)
    tl.store(out + at, total.to(out.dtype.element_ty), at < count)


@triton.jit
def _failure(own, lanes, TARGET: tl.constexpr):
    """Read by one lane, so that all of the program's threads decide alike."""
    word = sync.load_fresh(own.to(tl.pointer_type(tl.int32)) + lanes, lanes == _FAILURE, TARGET)
    return tl.sum(tl.where(lanes == _FAILURE, word, 0))
