"""A thread that tells the kernels of time and of deaths, and tells the group when they give up."""

import os
import threading
from collections.abc import Sequence

from accel.base import host, log
from accel.comm.faults import fault_error

from ...generic.group_config import GroupConfig
from .status_words import StatusWords

SELF_TEST_SECONDS = 30
_TICK_SECONDS = 0.05

#: A namespace of process ids, an id in it, and when that process started.
Process = tuple[str, int, str | None]


def this_process() -> Process:
    return host.process_namespace(), os.getpid(), host.process_start(os.getpid())


class Watchdog:
    def __init__(
        self, config: GroupConfig, status: StatusWords, processes: Sequence[Process], purpose: str
    ) -> None:
        self._config, self._status, self._purpose = config, status, purpose
        #: Seconds that a kernel waits, in place of the group's timeout.
        self.timeout: float | None = SELF_TEST_SECONDS
        self._is_self_testing = True
        # One that cannot be seen from here is missed only at the timeout.
        self._visible = {
            rank: (pid, start)
            for rank, (namespace, pid, start) in enumerate(processes)
            if namespace == host.process_namespace() and start and not _has_ended(pid, start)
        }
        self._stopping = threading.Event()
        self._tick()
        self._thread = threading.Thread(target=self._run, name="accel-quick-reduce", daemon=True)
        self._thread.start()

    def end_self_test(self) -> None:
        """Until now a kernel could fail without harm to the group."""
        self.timeout, self._is_self_testing = None, False
        self._tick()

    def report(self) -> None:
        """Makes the group refuse further calls, if a kernel has given up."""
        config, failure = self._config, self._status.failure()
        if failure and not self._is_self_testing:
            error = fault_error(*failure, config.members, config.timeout())
            if config.comm.fail(error):
                log.logger.error(
                    "NaN stands in place of the results of %s: %s", self._purpose, error
                )

    def stop(self) -> None:
        self._stopping.set()
        if threading.current_thread() is not self._thread:  # garbage is collected anywhere
            self._thread.join()
        self.report()

    def _run(self) -> None:
        while not self._stopping.wait(_TICK_SECONDS):
            self._tick()
            self.report()

    def _tick(self) -> None:
        gone = [rank for rank, process in self._visible.items() if _has_ended(*process)]
        self._status.update(self.timeout or self._config.timeout(), gone)


def _has_ended(pid: int, start: str) -> bool:
    try:
        return host.process_start(pid) != start
    except OSError:  # this process may be out of file descriptors
        return False
