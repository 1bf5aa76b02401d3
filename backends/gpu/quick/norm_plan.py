"""How the fused norm spreads its rows over programs, each of one warp. The choices are measured."""

from typing import NamedTuple

#: The longest block. A cell has eight bytes for each.
MOST_WORDS = 128
#: The largest tensor. accel.fusion's pass leaves larger ones alone too.
MOST_BYTES = 512 << 10

_MOST_PARTS = 64
# What a rank sends if all get all of its values. Beyond that, a second exchange is cheaper.
_MOST_DIRECT_BYTES = 96 << 10
# With two exchanges of a larger tensor, polling gets in the way of sending.
_MOST_QUIET_BYTES = 256 << 10
# The words that a program waits for at once: the quickest number, and what its registers hold.
_USUAL_INBOX, _MOST_INBOX = 256, 512


class NormPlan(NamedTuple):
    """A row has `parts` of `blocks` of `words` of four bytes."""

    parts: int
    #: 1, or one for each rank to sum.
    blocks: int
    words: int
    #: Whether programs watch one word of each peer's, before they read all.
    peeks: bool


def norm_plan(size: int, rows: int, row_bytes: int, lanes: int, programs: int) -> NormPlan | None:
    """None if an all-reduce and a norm are to run apart."""
    if rows * row_bytes > MOST_BYTES:
        return None
    is_direct = size == 2 or (size - 1) * rows * row_bytes <= _MOST_DIRECT_BYTES
    for blocks in (1, size) if is_direct else (size,):
        for words in (32, 64, MOST_WORDS):
            parts = -(-row_bytes // (4 * blocks * words))
            is_too_thin = parts > 1 and words < MOST_WORDS and 2 * size * words <= _USUAL_INBOX
            fits = parts <= _MOST_PARTS and rows * parts <= programs and size * words <= _MOST_INBOX
            if fits and words >= lanes and not is_too_thin:
                return NormPlan(
                    parts, blocks, words, blocks > 1 and rows * row_bytes > _MOST_QUIET_BYTES
                )
    return None
