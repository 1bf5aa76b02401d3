"""Runs matmuls one span at a time, so that they overlap with the transfer of other spans.

A span is a range of rows of the sequence. Each extra matmul reads the whole weight again. If the
spans are too short for the overlap to repay that, all rows are multiplied at once instead. Each
rank decides this alone, because the choice does not change what is sent.
"""

import collections
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..comm.transfers import EVERYTHING, Multiply

# A span gets its own matmul if the weight's hidden size is at most this many times the span's rows.
# Reading the weight again is then quick compared with transferring the span.
HIDDEN_PER_ROW = 8
# On an accelerator, a span of this many rows always gets its own matmul, because the arithmetic
# hides the time taken to read the weight.
_ROWS_THAT_FILL_A_DEVICE = 512


def multiply_arrivals(
    whole: Tensor, spans: Iterator[slice], ws: Sequence[Tensor], outs: Sequence[Tensor]
) -> None:
    """Writes `whole @ w` to the matching `out` for each weight, while `whole` is being gathered.

    `spans` yields each range of rows of `whole` once it has arrived.
    """
    for span in spans:
        if not _is_worth_a_matmul(span, sum(w.shape[1] for w in ws), whole):
            await_all(spans)
            span = EVERYTHING
        for w, out in zip(ws, outs, strict=True):
            torch.mm(whole[span], w, out=out[span])


def await_all(spans: Iterator[slice]) -> None:
    """Blocks until all remaining spans have arrived, by exhausting the iterator."""
    collections.deque(spans, 0)


def sum_of_products(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Multiply:
    """Returns a function `multiply(span, out)` that computes one span of a sum of matmuls.

    It writes the sum of `left[span] @ right` over all pairs to `out`. If the first span is too
    short for its own matmul, it computes all rows then, and copies each span from that result.
    """
    hidden = sum(right.shape[0] for right in rights)
    at_once: Tensor | None = None
    has_begun = False

    def multiply(span: slice, out: Tensor) -> None:
        nonlocal at_once, has_begun
        if not has_begun and not _is_worth_a_matmul(span, hidden, out):
            at_once = _add_up(lefts, rights, out.new_empty(len(lefts[0]), out.shape[1]))
        has_begun = True
        if at_once is None:
            _add_up([left[span] for left in lefts], rights, out)
        else:
            out.copy_(at_once[span])

    return multiply


def _add_up(lefts: Sequence[Tensor], rights: Sequence[Tensor], out: Tensor) -> Tensor:
    """Writes the sum of `left @ right` over all pairs to `out`, and returns `out`."""
    torch.mm(lefts[0], rights[0], out=out)
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        torch.addmm(out, left, right, out=out)
    return out


def _is_worth_a_matmul(span: slice, hidden: int, like: Tensor) -> bool:
    if span == EVERYTHING:
        return True
    rows: int = span.stop - span.start
    return rows * HIDDEN_PER_ROW >= hidden or (not like.is_cpu and rows >= _ROWS_THAT_FILL_A_DEVICE)
