"""Finds the rank at fault when a collective over gloo fails.

A rank sees only the peer it was waiting for, and that peer may just be waiting for another. So each
rank keeps a receive posted for one notice from every peer. A rank that fails sends its notice to
all; a rank that is waiting and finds a notice fails too, and sends its own. Whoever stays silent
was not in the collective.
"""

import contextlib
import time
from typing import Any, NamedTuple

import torch

from accel.comm.faults import Fault
from accel.comm.members import Members

_ANSWER_SECONDS = 0.1
# Longer after a timeout, when silence is the only evidence.
_ANSWER_SECONDS_AFTER_TIMEOUT = 0.6


class _Notice(NamedTuple):
    #: Zero if the sender only answers another's notice.
    fault: int
    peer: int
    ticks_waited: int
    #: Last, so that the notice is whole once this is set.
    sent: int = 1


class FailureDetector:
    def __init__(self, backend: Any, members: Members, tag: int) -> None:
        self._backend, self._members, self._tag = backend, members, tag
        notices = torch.zeros(members.size, len(_Notice._fields), dtype=torch.int64, device="cpu")
        self._rows = list(notices)
        self._notices = notices.numpy()
        self._transfers = []
        for peer in members.peers:
            # A closed connection is reported by the first message that matters.
            with contextlib.suppress(RuntimeError):
                self._transfers.append(backend.recv([self._rows[peer]], peer, tag))

    def has_notice(self) -> bool:
        return bool(self._notices[:, -1].any())

    def diagnose(
        self, fault: Fault | None, peer: int, ticks_waited: int
    ) -> tuple[Fault, list[int]]:
        """Reports what this rank saw of `peer`, and returns the fault and its culprits."""
        me = self._members.rank
        if fault is Fault.LOST and self._notices[peer, -1]:
            fault = None  # it gave its reason before it closed the connection
        self._notices[me] = _Notice(fault or 0, peer, ticks_waited)
        closed = set()
        for other in self._members.peers:
            try:
                self._transfers.append(self._backend.send([self._rows[me]], other, self._tag))
            except RuntimeError:
                closed.add(other)

        start = time.monotonic()
        while True:
            notices = {
                rank: _Notice(*row) for rank, row in enumerate(self._notices.tolist()) if row[-1]
            }
            silent = [rank for rank in range(self._members.size) if rank not in notices]
            failure = _blame(notices, silent, closed)
            timed_out = failure[0] in (Fault.TIMED_OUT, Fault.CUT_OFF)
            limit = _ANSWER_SECONDS_AFTER_TIMEOUT if timed_out else _ANSWER_SECONDS
            if closed.issuperset(silent) or time.monotonic() - start > limit:
                return failure
            time.sleep(0.005)


def _blame(
    notices: dict[int, _Notice], silent: list[int], closed: set[int]
) -> tuple[Fault, list[int]]:
    def accused(fault: Fault) -> list[int]:
        return sorted({notice.peer for notice in notices.values() if notice.fault == fault})

    if interrupted := accused(Fault.INTERRUPTED):
        return Fault.INTERRUPTED, interrupted
    lost = accused(Fault.LOST)
    if dead := [rank for rank in silent if rank in lost] or sorted(closed.intersection(silent)):
        return Fault.LOST, dead
    if silent and accused(Fault.CUT_OFF):
        return Fault.CUT_OFF, silent
    if not accused(Fault.TIMED_OUT):
        # Both ends live, so the connection itself failed.
        return Fault.LOST, lost or accused(Fault.CUT_OFF)
    # If all have answered, the one at fault has arrived since, and has waited least.
    return Fault.TIMED_OUT, silent or [min(notices, key=lambda rank: notices[rank].ticks_waited)]
