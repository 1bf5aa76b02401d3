"""Runs waits that cannot be interrupted on another thread, so that the caller's can be."""

import ctypes
import queue
import threading
from collections.abc import Callable

from .sentinel import Sentinel

TICK_SECONDS = 0.02


class Job:
    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._error: BaseException | None = None
        self._word = ctypes.c_uint64()
        self._sentinel = Sentinel(ctypes.addressof(self._word))
        self._done = threading.Lock()
        self._done.acquire()

    def wait(self, tick: Callable[[], None], spin_seconds: float) -> None:
        """Calls `tick` regularly until the work is done. If `tick` raises, the work goes on."""
        self._sentinel.changes_within(spin_seconds)
        while not self._done.acquire(timeout=TICK_SECONDS):
            tick()
        if self._error is not None:
            raise self._error

    def _run(self) -> None:
        try:
            assert self._work is not None
            self._work()
        except BaseException as error:
            self._error = error
        self._work = None  # an idle thread must not keep tensors alive
        self._done.release()
        self._sentinel.overwrite()


class HelperThread:
    """A daemon, unlike an executor's threads: one stuck in gloo must not stop the exit."""

    def __init__(self) -> None:
        self._running: tuple[threading.Thread, queue.SimpleQueue[Job | None]] | None = None

    def submit(self, work: Callable[[], object]) -> Job:
        """Jobs run in the order given."""
        if self._running is None:
            jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
            thread = threading.Thread(target=_serve, args=(jobs,), name="accel-gloo", daemon=True)
            thread.start()
            self._running = thread, jobs
        job = Job(work)
        self._running[1].put(job)
        return job

    def stop(self, wait_seconds: float = 0.0) -> None:
        """Ends the thread after its jobs. The next `submit` starts a new one."""
        running, self._running = self._running, None
        if running is not None:
            running[1].put(None)
            if wait_seconds:
                running[0].join(wait_seconds)


def _serve(jobs: "queue.SimpleQueue[Job | None]") -> None:
    while (job := jobs.get()) is not None:
        job._run()
