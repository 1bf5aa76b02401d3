"""Keeps a ring of one group's last calls on CPU data, from which a stalled job is diagnosed.

The C++ channel writes the same ring: see `csrc/recorder.h`.
"""

import array
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .signature import Signature

_CAPACITY = 256
# The ring starts with the numbers of calls that were entered and finished.
_HEADER, _FIELDS = 2, 3
_UNNAMED = -1


class Record(NamedTuple):
    number: int
    #: None for an exchange that is not one of the user's calls, such as the group's set-up.
    signature: Signature | None
    #: From `time.time_ns`.
    started: int


class Recorder:
    """One thread at a time writes it, and any thread may read it."""

    def __init__(self) -> None:
        self._words = array.array("q", bytes(8 * (_HEADER + _CAPACITY * _FIELDS)))
        self.address = self._words.buffer_info()[0]
        #: A (thread id, message) pair for each send or receive that a thread is waiting for.
        self.awaited: list[tuple[int, Any]] = []
        #: A function for each kind of GPU kernel that the group uses, such as "quick-reduce". It
        #: returns the start of the kernel's latest wait, and the ranks that it still waits for.
        self.kernels: dict[str, Callable[[], tuple[int, list[int]]]] = {}
        #: Whether the program means the current wait to be long, so that it is no stall.
        self.is_quiet = False

    def begin(self) -> None:
        words, number = self._words, self._words[0] + 1
        at = _offset(number)
        words[at], words[at + 2] = _UNNAMED, time.time_ns()
        words[0] = number

    def name(self, signature: Signature) -> None:
        """Says which call `begin` has started."""
        words, at = self._words, _offset(self._words[0])
        words[at], words[at + 1], _ = signature.pack()

    def end(self) -> None:
        self._words[1] = self._words[0]

    @property
    def entered(self) -> int:
        return self._words[0]

    def running(self) -> Record | None:
        return self.last(1)[0] if self._words[0] > self._words[1] else None

    def last(self, count: int = _CAPACITY) -> list[Record]:
        """Returns the last calls, oldest first."""
        words = self._words[:]
        # C++ does not hold the GIL, so it may be writing over the oldest.
        numbers = range(max(words[0] - min(count, _CAPACITY - 8), 0) + 1, words[0] + 1)
        records = []
        for number in numbers:
            what, numel, started = words[_offset(number) : _offset(number) + _FIELDS]
            signature = None if what == _UNNAMED else Signature.unpack(what, numel)
            records.append(Record(number, signature, started))
        return records


def _offset(number: int) -> int:
    return _HEADER + number % _CAPACITY * _FIELDS
