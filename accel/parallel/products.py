"""Matmuls a span at a time, unless that would cost more than it hides. Each rank decides alone."""

import collections
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..comm.transfers import EVERYTHING, Multiply

# Each further matmul reads the weight again, which must be quick beside the span's transfer.
HIDDEN_PER_ROW = 8
# With so many rows, a device's arithmetic hides that reading.
_ROWS_THAT_FILL_A_DEVICE = 512


def multiply_arrivals(
    whole: Tensor, spans: Iterator[slice], ws: Sequence[Tensor], outs: Sequence[Tensor]
) -> None:
    for span in spans:
        if not _is_worth_a_matmul(span, sum(w.shape[1] for w in ws), whole):
            await_all(spans)
            span = EVERYTHING
        for w, out in zip(ws, outs, strict=True):
            torch.mm(whole[span], w, out=out[span])


def await_all(spans: Iterator[slice]) -> None:
    collections.deque(spans, 0)


def sum_of_products(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Multiply:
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
    torch.mm(lefts[0], rights[0], out=out)
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        torch.addmm(out, left, right, out=out)
    return out


def _is_worth_a_matmul(span: slice, hidden: int, like: Tensor) -> bool:
    if span == EVERYTHING:
        return True
    rows: int = span.stop - span.start
    return rows * HIDDEN_PER_ROW >= hidden or (not like.is_cpu and rows >= _ROWS_THAT_FILL_A_DEVICE)
