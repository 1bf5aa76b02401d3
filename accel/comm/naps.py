"""Spares small asynchronous calls the cost of waking a background thread.

Such a call takes less time than the wake-up, and its caller usually waits for it soon, and so runs
it. While small calls keep coming, a background thread therefore sleeps in short naps, and looks at
the queue after each. A call that nobody waits for starts at most 1.1 naps late.
"""

import threading
import time

from . import order

_SMALL_BYTES = 64 << 10
_NAP_SECONDS = 0.001
# For this long, a call is left to its caller, who runs it faster than a background thread can.
_HEAD_START_SECONDS = 0.0001


class Naps:
    """One call queue's naps. Hold `order.lock` for every method."""

    def __init__(self) -> None:
        self._ended = threading.Condition(order.lock)
        self._is_napping = self._has_seen_a_small_call = False
        #: A nap that ends before this time is followed by another.
        self._head_start_ends = 0.0

    def covers(self, nbytes: int, is_alone: bool) -> bool:
        """Notes a new call of `nbytes`, and returns whether it can do without a wake-up.

        `is_alone` means that no other call is queued. Only such a call is left to its caller for
        a moment. Otherwise a stream of calls that nobody waits for would keep the thread asleep.
        """
        if nbytes > _SMALL_BYTES:
            return False
        self._has_seen_a_small_call = True
        if is_alone:
            self._head_start_ends = time.monotonic() + _HEAD_START_SECONDS
        return self._is_napping

    def take(self) -> bool:
        """Takes a nap if a small call has come since the last one began. Returns whether it did."""
        if self._is_napping or not self._has_seen_a_small_call:
            return False
        self._is_napping, self._has_seen_a_small_call = True, False
        try:
            self._ended.wait(_NAP_SECONDS)
            while time.monotonic() < self._head_start_ends:
                self._ended.wait(_NAP_SECONDS)
        finally:
            self._is_napping = False
        return True

    def end(self) -> None:
        if self._is_napping:
            self._head_start_ends = 0.0
            self._ended.notify()
