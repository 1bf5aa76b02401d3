"""Sums a run of consecutive items in the canonical order, as they come.

The canonical tree over a list consists of aligned runs whose lengths are powers of two. So any run
of items is a few whole subtrees, and those can be summed without knowing the other items.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Subtrees(Generic[T]):
    """The sums of the largest whole subtrees in a run of a list of `count` items.

    `join(left, right)` adds two sums, and may overwrite both. A run of n items from the list's
    start holds at most log2(n) + 1 sums at a time, and any other run at most twice as many.
    """

    def __init__(self, count: int, join: Callable[[T, T], T]) -> None:
        self._count, self._join = count, join
        #: The items that each sum covers, in order.
        self.spans: list[range] = []
        self.sums: list[T] = []

    def add(self, span: range, value: T) -> None:
        """Adds the sum of the subtree `span`, which must start where the last one ended."""
        while self.spans and self._are_siblings(self.spans[-1], span):
            span = range(self.spans.pop().start, span.stop)
            value = self._join(self.sums.pop(), value)
        self.spans.append(span)
        self.sums.append(value)

    def sibling_of(self, span: range) -> T | None:
        """Returns the sum to which `add` would first join that of `span`, if there is one."""
        return self.sums[-1] if self.spans and self._are_siblings(self.spans[-1], span) else None

    def _are_siblings(self, left: range, right: range) -> bool:
        is_complete = len(right) == len(left) or right.stop == self._count
        return is_complete and left.start % (2 * len(left)) == 0


def spans_of(run: range, count: int) -> list[range]:
    """Returns the subtrees into which `Subtrees` sums the items `run`."""
    spans, start = [], run.start
    while start < run.stop:
        length = start & -start or 1 << count.bit_length()
        while min(start + length, count) > run.stop:
            length //= 2
        spans.append(range(start, min(start + length, count)))
        start += length
    return spans
