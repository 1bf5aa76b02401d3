"""Runs gloo's blocking waits on a background thread.

gloo's `wait` cannot be interrupted. With that call on another thread, the caller stays free to
notice Ctrl-C, a timeout or a peer's failure.
"""

import ctypes
import queue
import threading
from collections.abc import Callable

from .sentinel import Sentinel

#: How often `Job.wait` calls its `tick` callback.
TICK_SECONDS = 0.02


class Job:
    """A function submitted to a `HelperThread`, which the submitter can wait for."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._error: BaseException | None = None
        self._word = ctypes.c_uint64()
        self._sentinel = Sentinel(ctypes.addressof(self._word))
        self._done = threading.Lock()
        self._done.acquire()

    def wait(self, tick: Callable[[], None], spin_seconds: float) -> None:
        """Blocks until the function has finished, and re-raises its exception if it raised one.

        Spins for up to `spin_seconds`, then sleeps, calling `tick` every TICK_SECONDS. If `tick`
        raises, the wait ends but the function keeps running.
        """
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
        self._work = None  # so that the idle thread does not keep the job's tensors alive
        self._done.release()
        self._sentinel.overwrite()


class HelperThread:
    """Runs jobs one at a time on a background thread, which starts on first use.

    Unlike a `ThreadPoolExecutor`'s threads, this one is a daemon, so it cannot keep the process
    from exiting if it is stuck in gloo.
    """

    def __init__(self) -> None:
        self._running: tuple[threading.Thread, queue.SimpleQueue[Job | None]] | None = None

    def submit(self, work: Callable[[], object]) -> Job:
        """Queues `work` to run after all jobs submitted earlier."""
        if self._running is None:
            jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
            thread = threading.Thread(target=_serve, args=(jobs,), name="accel-gloo", daemon=True)
            thread.start()
            self._running = thread, jobs
        job = Job(work)
        self._running[1].put(job)
        return job

    def stop(self, wait_seconds: float = 0.0) -> None:
        """Tells the thread to exit after its queued jobs, and waits up to `wait_seconds` for that.

        The next `submit` starts a new thread.
        """
        running, self._running = self._running, None
        if running is not None:
            running[1].put(None)
            if wait_seconds:
                running[0].join(wait_seconds)


def _serve(jobs: "queue.SimpleQueue[Job | None]") -> None:
    while (job := jobs.get()) is not None:
        job._run()
