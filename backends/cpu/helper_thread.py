"""Runs calls that cannot be interrupted on another thread, so that the caller's wait can be."""

import queue
import threading
from collections.abc import Callable

TICK_SECONDS = 0.02


class _Job:
    def __init__(self, work: Callable[[], object]) -> None:
        self.work = work
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def run(self) -> None:
        try:
            self.work()
        except BaseException as error:
            self.error = error
        self.done.release()


class HelperThread:
    """A daemon, unlike an executor's threads: one stuck in gloo must not stop the exit."""

    def __init__(self) -> None:
        self._running: tuple[threading.Thread, queue.SimpleQueue[_Job | None]] | None = None

    def run(self, work: Callable[[], object], tick: Callable[[], None]) -> None:
        """Calls `tick` regularly until `work` is done. If `tick` raises, `work` goes on."""
        if self._running is None:
            jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
            thread = threading.Thread(target=_serve, args=(jobs,), name="accel-gloo", daemon=True)
            thread.start()
            self._running = thread, jobs
        job = _Job(work)
        self._running[1].put(job)
        while not job.done.acquire(timeout=TICK_SECONDS):
            tick()
        if job.error is not None:
            raise job.error

    def stop(self, wait_seconds: float = 0.0) -> None:
        """Ends the thread after its current job. The next `run` starts a new one."""
        running, self._running = self._running, None
        if running is not None:
            running[1].put(None)
            if wait_seconds:
                running[0].join(wait_seconds)


def _serve(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        job.run()
        del job  # an idle thread must not keep tensors alive
