"""Chooses how the fused all-reduce and RMSNorm kernel splits rows among its one-warp programs.

A row is split into parts, one per program. A part consists of blocks, and a block of 4-byte words.
One block is what a program sends to one peer in one exchange. The thresholds come from
measurements.
"""

from typing import NamedTuple

#: The most words in a block. A receive buffer (a slot) needs 8 bytes per word, including the flag.
MAX_WORDS = 128
#: The largest tensor that the kernel handles. accel.fusion's pass does not fuse larger ones either.
MAX_BYTES = 512 << 10

_MAX_PARTS = 64
# The most bytes that a rank sends in a one-shot all-reduce, over all peers. Above this, two-shot is
# faster.
_MAX_DIRECT_BYTES = 96 << 10
# In a two-shot all-reduce of a tensor larger than this, polling whole slots slows down the senders.
_MAX_QUIET_BYTES = 256 << 10
# How many words, over all ranks, a program waits for at once: the fastest number, and the most that
# fit in its registers.
_USUAL_INBOX, _MAX_INBOX = 256, 512


class NormPlan(NamedTuple):
    """How the fused norm kernel divides one row of the tensor among Triton programs.

    `parts` programs share the row. Each handles `blocks` blocks of `words` 32-bit words.
    """

    parts: int
    #: 1 for a one-shot all-reduce. For two-shot, the number of ranks: each rank sums one block.
    blocks: int
    words: int
    #: Whether a program polls only the last word from each peer before it reads whole slots.
    peeks: bool


def norm_plan(size: int, rows: int, row_bytes: int, lanes: int, programs: int) -> NormPlan | None:
    """Returns a plan for the fused kernel, or None if the all-reduce and norm must run separately.

    `size` is the number of ranks, `lanes` the warp size, and `programs` the most programs that can
    be resident at once.
    """
    if rows * row_bytes > MAX_BYTES:
        return None
    is_direct = size == 2 or (size - 1) * rows * row_bytes <= _MAX_DIRECT_BYTES
    for blocks in (1, size) if is_direct else (size,):
        for words in (32, 64, MAX_WORDS):
            parts = -(-row_bytes // (4 * blocks * words))
            is_too_thin = parts > 1 and words < MAX_WORDS and 2 * size * words <= _USUAL_INBOX
            fits = parts <= _MAX_PARTS and rows * parts <= programs and size * words <= _MAX_INBOX
            if fits and words >= lanes and not is_too_thin:
                peeks = blocks > 1 and rows * row_bytes > _MAX_QUIET_BYTES
                return NormPlan(parts, blocks, words, peeks)
    return None
