"""Runs a group's calls one at a time, in the order in which they were made."""

import collections
import functools
import math
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeAlias

from ..errors import AccelError

Job: TypeAlias = Callable[[], Any]

_THREAD_NAME = "accel-async"
# A call whose group is closed under it ends within a roll call's time.
_EXIT_WAIT_SECONDS = 2


def is_background() -> bool:
    """Whether the running call's caller has gone on to other work."""
    return threading.current_thread().name == _THREAD_NAME


class Task(futures.Future[Any]):
    #: Its place among the group's tasks.
    number = 0
    #: A call that one of its callbacks makes comes after the queued tasks up to this number.
    horizon = math.inf


class CallQueue:
    """`with turns:` is for a call that runs now; `submit` is for one that runs in the background.

    Whichever thread has the turn first runs what is queued. So a thread of this class is only one
    of the candidates, and a caller that waits at once is spared the wait for it to wake.

    Callbacks run within the turn, one task's at a time, so their calls cannot be left in the queue.
    """

    def __init__(self, on_change: Callable[[], None], on_interrupt: Callable[[], None]) -> None:
        """`on_change` follows `is_idle`. `on_interrupt` hears of a call that Ctrl-C broke off.

        The peers may not have heard of that call, and would pair theirs with this rank's next.
        """
        self._on_change, self._on_interrupt = on_change, on_interrupt
        self._lock = threading.RLock()
        self._holder: int | None = None
        self._depth = 0
        self._queued: collections.deque[tuple[Job, Task]] = collections.deque()
        self._submitted = 0
        #: Tasks that have run, each with what completes it, and the one that is calling back.
        self._ran: collections.deque[tuple[Task, Callable[[], None]]] = collections.deque()
        self._calling_back: Task | None = None
        self._unfinished: set[Task] = set()
        self._worker: tuple[threading.Thread, queue.SimpleQueue[bool]] | None = None
        self._worker_lock = threading.RLock()

    def is_idle(self) -> bool:
        return not self._unfinished

    def __enter__(self) -> None:
        try:
            self._take(blocking=True)
        except BaseException:
            self._on_interrupt()
            raise
        try:
            if self._calling_back is not None:
                # Read for each task: another thread may seal it, and then submit more.
                while self._queued and self._queued[0][1].number <= self._calling_back.horizon:
                    self._run_next()
            elif self._depth == 1:
                while self._queued or self._ran:
                    self._advance()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
        self._lock.release()

    def submit(self, job: Job) -> Task:
        task = Task()
        if self.is_mine():
            with self:
                self._run(job, task)()
            return task
        bell = self._bell()
        task.number = self._submitted = self._submitted + 1
        self._unfinished.add(task)
        self._on_change()
        self._queued.append((job, task))
        bell.put(True)
        return task

    def seal(self, task: Task) -> None:
        """Says that it can get no more callbacks, whose calls thus precede any submitted later.

        That is the order they have on a rank where the task was done before they were attached.
        """
        task.horizon = min(task.horizon, self._submitted)

    def wait(self, task: Task, seconds: float | None = None) -> bool:
        """Whether the task is done. With no limit, this thread may be the one to run it."""
        if not task.done() and seconds is None and self._take(blocking=False):
            try:
                # Never leaving a task that has run for nobody to complete.
                while self._ran or (self._queued and not task.done()):
                    self._advance()
            finally:
                self.__exit__()
            if not task.done():
                raise AccelError("this call can no longer finish: it is waited for within itself")
        return task.done() or bool(futures.wait([task], seconds).done)

    def finish(self) -> None:
        """Waits for what was submitted. A call that is not a task is not waited for."""
        if self._unfinished and not self.is_mine():
            with self:
                pass

    def stop(self) -> None:
        """Ends the thread. The next `submit` starts another."""
        with self._worker_lock:
            worker, self._worker = self._worker, None
        if worker is not None:
            worker[1].put(False)
            if worker[0] is not threading.current_thread() and not self.is_mine():
                worker[0].join(_EXIT_WAIT_SECONDS)

    def is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    def _take(self, blocking: bool) -> bool:
        if not self._lock.acquire(blocking):
            return False
        self._holder = threading.get_ident()
        self._depth += 1
        return True

    def _run_next(self) -> None:
        job, task = self._queued.popleft()
        self._ran.append((task, self._run(job, task)))

    def _advance(self) -> None:
        """Completes the oldest task."""
        if not self._ran:
            self._run_next()
        task, complete = self._ran.popleft()
        outer, self._calling_back = self._calling_back, task
        try:
            complete()
        finally:
            self._calling_back = outer
            self._retire(task)

    def _run(self, job: Job, task: Task) -> Callable[[], None]:
        """Returns what completes the task."""
        outer, self._calling_back = self._calling_back, None
        try:
            return functools.partial(task.set_result, job())
        except Exception as error:
            return functools.partial(task.set_exception, error)
        except BaseException:
            self._on_interrupt()
            task.set_exception(AccelError("this call was broken off by Ctrl-C"))
            self._retire(task)
            raise
        finally:
            self._calling_back = outer

    def _retire(self, task: Task) -> None:
        self._unfinished.discard(task)
        self._on_change()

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
            if self._unfinished:
                with self:
                    pass
