"""A few words of host memory, through which the host and its kernels tell each other of trouble."""

import enum
import time

import torch

from accel.comm.faults import Fault


class Word(enum.IntEnum):
    """The host writes the first three. Sets of ranks are bit masks."""

    #: In milliseconds, like the next.
    CLOCK = 0
    #: How long a kernel waits for a peer.
    TIMEOUT = 1
    #: The ranks whose processes have ended.
    GONE = 2
    #: Those of them that a kernel needed.
    LOST = 3
    #: The ranks that a kernel lost patience with.
    LATE = 4


class StatusWords:
    def __init__(self, pinned: bool) -> None:
        self._tensor = torch.zeros(len(Word), dtype=torch.int32, device="cpu", pin_memory=pinned)
        self._words = self._tensor.numpy()
        self.address = self._tensor.data_ptr()

    def update(self, timeout_seconds: float, gone: list[int]) -> None:
        self._words[Word.CLOCK] = (int(time.monotonic() * 1000) + 2**31) % 2**32 - 2**31
        self._words[Word.TIMEOUT] = min(int(timeout_seconds * 1000), 2**26)
        self._words[Word.GONE] = sum(1 << rank for rank in gone)

    def give_up_on(self, rank: int) -> None:
        """Ends every wait of this rank's kernels."""
        self._words[Word.LOST] |= 1 << rank

    def failure(self) -> tuple[Fault, list[int]] | None:
        """Why a kernel gave up, if one has."""
        lost, late = self._words[Word.LOST :].tolist()
        if not lost and not late:
            return None
        ranks = [rank for rank in range(32) if (lost or late) >> rank & 1]
        return Fault.LOST if lost else Fault.TIMED_OUT, ranks
