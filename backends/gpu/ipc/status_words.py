"""A few int32 words in pinned host memory, through which a rank and its kernels report failures.

The watchdog thread writes the time, the timeout and the dead ranks. A kernel that waits for a peer
reads these to decide when to give up, and writes whom it waits for and which ranks were at fault.
The host can read that without synchronising with the GPU.
"""

import enum
import time

import torch

from accel.comm.faults import Fault

# A wait that has made no check for this long has ended. The time is generous, because processes
# that share a GPU pause each other's kernels.
_ENDED_MILLISECONDS = 400


class Word(enum.IntEnum):
    """The index of each status word. A set of ranks is a bit mask, with bit r for rank r.

    The host writes CLOCK, TIMEOUT and GONE. Kernels write the others.
    """

    #: The host's monotonic clock in milliseconds. It wraps around.
    CLOCK = 0
    #: How many milliseconds a kernel waits for a peer.
    TIMEOUT = 1
    #: The ranks whose processes have ended.
    GONE = 2
    #: The dead ranks that a kernel was waiting for.
    LOST = 3
    #: The ranks that a kernel timed out waiting for.
    LATE = 4
    #: The ranks that the latest long wait was for, and the CLOCK at its first and its last check.
    AWAITED = 5
    SINCE = 6
    CHECKED = 7


class StatusWords:
    """A few integers that both the host and the kernels see, for timeouts and failures.

    `Word` lists them. Kernels receive `address` as their `status` argument.
    """

    def __init__(self, pinned: bool) -> None:
        self._tensor = torch.zeros(len(Word), dtype=torch.int32, device="cpu", pin_memory=pinned)
        self._words = self._tensor.numpy()
        self.address = self._tensor.data_ptr()

    def update(self, timeout_seconds: float, gone: list[int]) -> None:
        """Publishes the current time, the timeout and the list of dead ranks to the kernels."""
        self._words[Word.CLOCK] = (int(time.monotonic() * 1000) + 2**31) % 2**32 - 2**31
        self._words[Word.TIMEOUT] = min(int(timeout_seconds * 1000), 2**26)
        self._words[Word.GONE] = sum(1 << rank for rank in gone)

    def give_up_on(self, rank: int) -> None:
        """Marks `rank` as lost, which ends every current and future wait of this rank's kernels."""
        self._words[Word.LOST] |= 1 << rank

    def failure(self) -> tuple[Fault, list[int]] | None:
        """Returns (kind of fault, ranks at fault) if a kernel has given up, or else None."""
        lost, late = self._words[Word.LOST : Word.LATE + 1].tolist()
        if not lost and not late:
            return None
        return Fault.LOST if lost else Fault.TIMED_OUT, _ranks_in(lost or late)

    def current_wait(self) -> tuple[int, list[int]]:
        """Returns the clock at the latest wait's start, and the ranks that it still waits for."""
        awaited, since, checked = self._words[Word.AWAITED :].tolist()
        is_recent = (int(self._words[Word.CLOCK]) - checked) % 2**32 < _ENDED_MILLISECONDS
        return since, _ranks_in(awaited if is_recent else 0)


def _ranks_in(mask: int) -> list[int]:
    return [rank for rank in range(32) if mask >> rank & 1]
