"""Runs a group's calls one at a time, in the order in which they were made."""

import collections
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeAlias

from .errors import AccelError

Job: TypeAlias = Callable[[], Any]
Task: TypeAlias = futures.Future[Any]

_THREAD_NAME = "accel-async"
# A call whose group is closed under it ends within a roll call's time.
_LONGEST_FAREWELL_SECONDS = 2


def is_background() -> bool:
    """Whether the running call's caller has gone on to other work."""
    return threading.current_thread().name == _THREAD_NAME


class Turns:
    """`with turns:` is for a call that runs now; `submit` is for one that runs in the background.

    Whichever thread has the turn first runs what is queued. So a thread of this class is only one
    of the candidates, and a caller that waits at once is spared the wait for it to wake.

    A task's callbacks run within its turn, and calls that they make run at once. They thereby keep
    their place in the order on every rank, however far ahead the submitting thread is.
    """

    def __init__(self, on_change: Callable[[], None], on_interrupt: Callable[[], None]) -> None:
        """`on_change` follows `is_idle`. `on_interrupt` hears of a task that Ctrl-C broke off."""
        self._on_change, self._on_interrupt = on_change, on_interrupt
        self._lock = threading.RLock()
        self._holder: int | None = None
        self._depth = 0
        self._queued: collections.deque[tuple[Job, Task]] = collections.deque()
        self._unfinished: set[Task] = set()
        self._worker: tuple[threading.Thread, queue.SimpleQueue[bool]] | None = None
        self._worker_lock = threading.RLock()

    def is_idle(self) -> bool:
        return not self._unfinished

    def __enter__(self) -> None:
        self._take(blocking=True)
        try:
            while self._depth == 1 and self._queued:
                self._run_next()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
        self._lock.release()

    def submit(self, job: Job) -> Task:
        task: Task = futures.Future()
        if self._is_mine():
            self._run(job, task)
            return task
        bell = self._bell()
        self._unfinished.add(task)
        self._on_change()
        self._queued.append((job, task))
        bell.put(True)
        return task

    def wait(self, task: Task, seconds: float | None = None) -> bool:
        """Whether the task is done. With no limit, this thread may be the one to run it."""
        if not task.done() and seconds is None and self._take(blocking=False):
            try:
                while self._queued and not task.done():
                    self._run_next()
            finally:
                self.__exit__()
            if not task.done():
                raise AccelError("this call can no longer finish: it is waited for within itself")
        return task.done() or bool(futures.wait([task], seconds).done)

    def finish(self) -> None:
        """Waits for what was submitted. A call that is not a task is not waited for."""
        if self._unfinished and not self._is_mine():
            with self:
                pass

    def stop(self) -> None:
        """Ends the thread. The next `submit` starts another."""
        with self._worker_lock:
            worker, self._worker = self._worker, None
        if worker is not None:
            worker[1].put(False)
            if worker[0] is not threading.current_thread() and not self._is_mine():
                worker[0].join(_LONGEST_FAREWELL_SECONDS)

    def _is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    def _take(self, blocking: bool) -> bool:
        if not self._lock.acquire(blocking):
            return False
        self._holder = threading.get_ident()
        self._depth += 1
        return True

    def _run_next(self) -> None:
        job, task = self._queued.popleft()
        try:
            self._run(job, task)
        finally:
            self._unfinished.discard(task)
            self._on_change()

    def _run(self, job: Job, task: Task) -> None:
        try:
            result = job()
        except Exception as error:
            task.set_exception(error)
        except BaseException:
            # The peers may not have heard of this call, and would pair it with the next.
            self._on_interrupt()
            task.set_exception(AccelError("this call was broken off by Ctrl-C"))
            raise
        else:
            task.set_result(result)

    def _bell(self) -> "queue.SimpleQueue[bool]":
        with self._worker_lock:
            if self._worker is None:
                bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
                # A daemon, or Python would wait for it before any exit hook could end it.
                thread = threading.Thread(target=self._serve, args=(bell,), name=_THREAD_NAME)
                thread.daemon = True
                thread.start()
                self._worker = thread, bell
            return self._worker[1]

    def _serve(self, bell: "queue.SimpleQueue[bool]") -> None:
        while bell.get():
            if self._queued:
                with self:
                    pass
