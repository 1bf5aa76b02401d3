"""The Triton kernels behind `Window`: a barrier, a NaN fill after a failure, and the final sum.

A window is a rank's IPC buffer for the sequence-parallel matmuls (see window.py). The data itself
is moved by the driver's asynchronous copies, not by these kernels.
"""

import triton
import triton.language as tl

from ..common import device_math as math
from ..ipc import device_sync as sync

#: The size of the state at the start of a window, which is an array of int32. It holds one flag per
#: rank, the barrier count at index _STEPS, and the failure word at index _FAILURE.
CONTROL_BYTES = tl.constexpr(4096)
_STEPS, _FAILURE = tl.constexpr(16), tl.constexpr(17)
# Any rank may write the failure word. Bits 0 to 7 mark lost ranks, and bits 8 to 15 late ranks.
_LOST_BITS, _LATE_SHIFT = tl.constexpr(0xFF), tl.constexpr(8)
# A flag that is advanced by this much satisfies all later barriers.
_FAR_AHEAD = tl.constexpr(1 << 30)


@triton.jit(do_not_specialize=["rank", "leaves"])
def barrier(buffers, status, rank, leaves, THREADS: tl.constexpr, TARGET: tl.constexpr):
    """Blocks this rank's stream until every rank has reached the barrier. Runs as one program.

    `buffers` holds the windows' addresses in rank order. The wait is bounded (see device_sync.py).
    `leaves` is 1 if this rank is abandoning the operation, in which case it does not wait.

    A rank that gives up or leaves goes on to overwrite data that its peers may still be copying. So
    it first writes the failure word on every rank, so that `fill_nan` overwrites their results.
    Only then does it advance its flags, so that the peers pass all later barriers without waiting.
    """
    SIZE: tl.constexpr = len(buffers)
    lanes = tl.arange(0, THREADS)
    is_peer = (lanes < SIZE) & (lanes != rank)
    bases = tl.zeros((THREADS,), tl.int64)
    for other in tl.static_range(SIZE):
        bases = tl.where(lanes == other, buffers[other], bases)
    own = tl.sum(tl.where(lanes == rank, bases, 0))
    steps = own.to(tl.pointer_type(tl.int32)) + _STEPS
    step = tl.load(steps) + 1

    failure = _failure(own, lanes, TARGET) | leaves << rank
    if failure == 0:
        sync.store_release(bases + 4 * rank, step, is_peer, TARGET)
        if not sync.wait(own + 4 * lanes, step, lanes, is_peer, status, TARGET):
            lost, late = sync.failure(status, lanes, TARGET)
            failure = lost | late << _LATE_SHIFT
        tl.store(steps, step)
    if failure != 0:
        sync.store_release(bases + 4 * _FAILURE, failure, lanes < SIZE, TARGET)
        sync.store_release(bases + 4 * rank, step + _FAR_AHEAD, is_peer, TARGET)


@triton.jit(do_not_specialize=["result", "nbytes"])
def fill_nan(result, nbytes, own, status, THREADS: tl.constexpr, TARGET: tl.constexpr):
    """Fills `nbytes` at the address `result` with NaN if any rank has given up or left.

    `own` is the address of this rank's window. The failure is also copied to the status words, so
    that the host reports it. The fill sets all bits, which is NaN in every float dtype.
    """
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
    """Sums `addends`, of shape [SIZE, count], over ranks into `out`, as a pairwise tree."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    wide: tl.constexpr = tl.float64 if addends.dtype.element_ty == tl.float64 else tl.float32
    values = ()
    for sender in tl.static_range(SIZE):
        values += (tl.load(addends + sender * tl.cast(count, tl.int64) + at, at < count).to(wide),)
    total = math.tree(values, 0, SIZE, 0, False)
    tl.store(out + at, total.to(out.dtype.element_ty), at < count)


@triton.jit
def _failure(own, lanes, TARGET: tl.constexpr):
    """Returns the failure word of the window at the address `own`, which is 0 if nothing failed.

    Only one lane reads it, so that all threads of the program see the same value.
    """
    word = sync.load_fresh(own.to(tl.pointer_type(tl.int32)) + lanes, lanes == _FAILURE, TARGET)
    return tl.sum(tl.where(lanes == _FAILURE, word, 0))
