"""Keeps the ranks of one `micro_batches` block in step, so that all go on or all raise."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from ..collectives import reports
from ..comm.communicator import Communicator
from ..errors import AccelError, CollectiveMismatchError

# FSDP2 may have started this many calls that a rank which leaves will never make.
_MOST_MISMATCHES = 8
#: How many blocks are open on each group.
_open: collections.Counter[Communicator] = collections.Counter()


class Agreement:
    """Exchanges a block's reports. Use it within `reporting`."""

    def __init__(self, comm: Communicator) -> None:
        self.comm, self._level = comm, _open[comm]
        #: Whether all ranks have already learnt that the block has failed.
        self._is_reported = False

    def on(self, stage: str, *keys: str, **report: Any) -> list[dict[str, Any]]:
        """Returns all ranks' `report`. Raises unless they are at `stage` and agree in `keys`."""
        if self._is_reported:
            raise AccelError("this step has already failed")
        found = self._exchange(report | {"stage": stage})
        self._is_reported = True
        reports.check(self.comm, found, "micro_batches", "level", "stage", *keys)
        self._is_reported = False
        return found

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Makes the other ranks raise at their next report, if the block does."""
        _open[self.comm] += 1
        try:
            yield
        except Exception as error:
            if not self._is_reported:
                self._report(error)
            raise
        except BaseException:  # Ctrl-C must not wait for the peers
            self.comm.break_off()
            raise
        finally:
            _open.subtract([self.comm])
            if not _open[self.comm]:
                del _open[self.comm]

    def _report(self, error: Exception) -> None:
        # If the group has failed, this rank's own error says more.
        with contextlib.suppress(AccelError):
            for _ in range(_MOST_MISMATCHES):
                # A mismatch is with a call within the model, and the peers now have its error.
                with contextlib.suppress(CollectiveMismatchError):
                    self._exchange(reports.of_error(error))
                    return

    def _exchange(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Repeats `report` while a peer answers from a call inside the block, which raises."""
        while True:
            found = reports.gather(self.comm, "micro_batches", report | {"level": self._level})
            if all(each.get("level", self._level + 1) <= self._level for each in found):
                return found
