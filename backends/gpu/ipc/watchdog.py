"""Runs the thread that keeps GPU kernels from waiting forever for a peer.

A kernel cannot see the host's clock or processes. So the thread publishes the time, the timeout and
the dead ranks in the status words. When a kernel gives up, the thread marks the group as failed.
"""

import os
import threading
from collections.abc import Sequence

from accel.base import host, log
from accel.comm.faults import fault_error

from ...generic.group_config import GroupConfig
from .status_words import StatusWords

SELF_TEST_SECONDS = 30
_TICK_SECONDS = 0.05

#: Identifies a process by its PID namespace, its pid and its start time.
Process = tuple[str, int, str | None]


def this_process() -> Process:
    return host.process_namespace(), os.getpid(), host.process_start(os.getpid())


class Watchdog:
    """Updates one connection's status words from a background thread, until `stop` is called.

    `report` runs both on that thread and on the threads that call collectives. `processes` lists
    every rank's process, in rank order.
    """

    def __init__(
        self, config: GroupConfig, status: StatusWords, processes: Sequence[Process], purpose: str
    ) -> None:
        self._config, self._status, self._purpose = config, status, purpose
        #: How many seconds a kernel waits for a peer, or None to use the group's timeout.
        self.timeout: float | None = SELF_TEST_SECONDS
        self._should_report = False
        # The ranks whose processes this one can see in /proc. The death of any other rank is
        # detected only by the timeout.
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
        """Switches to the group's timeout. From now on, a kernel that gives up fails the group."""
        self.timeout, self._should_report = None, True
        self._config.comm.recorder.kernels[self._purpose] = self._status.current_wait
        self._tick()

    def report(self) -> None:
        """Marks the group as failed if a kernel has given up, so that later calls raise."""
        config, failure = self._config, self._status.failure()
        if failure and self._should_report:
            error = fault_error(*failure, config.members, config.timeout())
            config.comm.fail(error)
            self._should_report = False
            log.logger.error("accel filled the results of %s with NaN: %s", self._purpose, error)

    def stop(self) -> None:
        self._stopping.set()
        self._config.comm.recorder.kernels.pop(self._purpose, None)
        # Garbage collection can call this on any thread, including the watchdog's own.
        if threading.current_thread() is not self._thread:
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
    except OSError:  # assume it is alive: this process may just be out of file descriptors
        return False
