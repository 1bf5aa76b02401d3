"""Runs a group's collectives one at a time, in the order in which they were called.

A thread must hold the queue's lock to run a collective or its callbacks.
"""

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
# How long `stop` waits for the background thread. If a group is closed during a call, the call ends
# as soon as failure detection has finished, which takes less time than this.
_EXIT_WAIT_SECONDS = 2


def is_background() -> bool:
    """Returns whether this is a queue's background thread, which runs while the caller computes."""
    return threading.current_thread().name == _THREAD_NAME


class Task(futures.Future[Any]):
    """The future of one asynchronous call."""

    #: The task's position in the order of submission, counting from 1.
    number = 0
    #: A collective that one of this task's callbacks starts runs after the queued tasks with
    #: numbers up to this one, and before the rest. `CallQueue.seal` lowers it.
    horizon = math.inf


class CallQueue:
    """Orders one group's calls. The user's threads and a background thread all use it.

    A synchronous call runs inside `with queue:`, which takes the queue's reentrant lock and first
    runs all the queued calls. `submit` queues an asynchronous call.

    Whichever thread takes the lock first runs the queued calls, so that need not be the background
    thread. A caller that waits for its call at once can run the call itself, which is faster than
    waiting for the background thread to wake up.

    A task's callbacks run with the lock held, for one task at a time. No other thread can run a
    call meanwhile, so a collective that a callback starts is never queued, even if it is
    asynchronous. It runs in the callback, after the queued calls that `Task.horizon` puts first.
    """

    def __init__(self, on_change: Callable[[], None], on_interrupt: Callable[[], None]) -> None:
        """Creates an empty queue. The background thread starts when the first call is queued.

        `on_change` is called whenever `is_idle()` may have changed. `on_interrupt` is called when
        Ctrl-C interrupts a queued call, or a wait for the lock. It must fail the group: the peers
        may not have seen the interrupted call, and would match theirs with this rank's next.
        """
        self._on_change, self._on_interrupt = on_change, on_interrupt
        self._lock = threading.RLock()
        #: The id of the thread that holds the lock, and how many times it has acquired the lock.
        self._holder: int | None = None
        self._depth = 0
        self._queued: collections.deque[tuple[Job, Task]] = collections.deque()
        self._submitted = 0
        #: Tasks whose jobs have run but whose futures are not yet complete. Each comes with a
        #: function that completes the future, and so runs its callbacks.
        self._ran: collections.deque[tuple[Task, Callable[[], None]]] = collections.deque()
        #: The task whose callbacks are running, if any.
        self._calling_back: Task | None = None
        self._unfinished: set[Task] = set()
        #: The background thread and its wake-up queue. True wakes the thread, and False ends it.
        self._worker: tuple[threading.Thread, queue.SimpleQueue[bool]] | None = None
        self._worker_lock = threading.RLock()

    def is_idle(self) -> bool:
        return not self._unfinished

    def __enter__(self) -> None:
        try:
            self._acquire(blocking=True)
        except BaseException:
            self._on_interrupt()
            raise
        try:
            if self._calling_back is not None:
                # A callback is starting a collective. Read the horizon again for each task, because
                # another thread may seal the callback's task and then submit more.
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
        """Queues `job`, and returns its future.

        If this thread is already inside a call or a callback of this queue, it runs `job` at once.
        """
        task = Task()
        if self.is_held_by_this_thread():
            with self:
                self._run(job, task)()
            return task
        wakeups = self._ensure_worker()
        task.number = self._submitted = self._submitted + 1
        self._unfinished.add(task)
        self._on_change()
        self._queued.append((job, task))
        wakeups.put(True)
        return task

    def seal(self, task: Task) -> None:
        """Marks `task` as taking no more callbacks.

        Collectives that its callbacks start then run before any call that is submitted after this
        point. They have that same order on a rank where the task was done before the callbacks were
        attached, because there the callbacks ran immediately. So all ranks keep one order.
        """
        task.horizon = min(task.horizon, self._submitted)

    def wait(self, task: Task, seconds: float | None = None) -> bool:
        """Waits for `task` for at most `seconds`, and returns whether it is done.

        If there is no time limit and the lock is available, this thread runs the task itself.
        """
        if not task.done() and seconds is None and self._acquire(blocking=False):
            try:
                # Complete every task that has run, even after `task` is done, because no other
                # thread may come to do so.
                while self._ran or (self._queued and not task.done()):
                    self._advance()
            finally:
                self.__exit__()
            if not task.done():
                raise AccelError("deadlock: wait() was called from inside the call it waits for")
        return task.done() or bool(futures.wait([task], seconds).done)

    def finish(self) -> None:
        """Waits for all submitted tasks, unless this thread holds the lock.

        If there are none, it returns at once, even if another thread is in a synchronous call.
        """
        if self._unfinished and not self.is_held_by_this_thread():
            with self:
                pass

    def stop(self) -> None:
        """Ends the background thread. The next `submit` starts a new one."""
        with self._worker_lock:
            worker, self._worker = self._worker, None
        if worker is not None:
            worker[1].put(False)
            if worker[0] is not threading.current_thread() and not self.is_held_by_this_thread():
                worker[0].join(_EXIT_WAIT_SECONDS)

    def is_held_by_this_thread(self) -> bool:
        """Returns whether the current thread holds the queue's lock."""
        return self._holder == threading.get_ident()

    def _acquire(self, blocking: bool) -> bool:
        if not self._lock.acquire(blocking):
            return False
        self._holder = threading.get_ident()
        self._depth += 1
        return True

    def _run_next(self) -> None:
        job, task = self._queued.popleft()
        self._ran.append((task, self._run(job, task)))

    def _advance(self) -> None:
        """Completes the oldest task, which runs its callbacks. Runs its job first if necessary."""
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
        """Runs `job`, and returns a function that completes `task` with the result or the error."""
        outer, self._calling_back = self._calling_back, None
        try:
            return functools.partial(task.set_result, job())
        except Exception as error:
            return functools.partial(task.set_exception, error)
        except BaseException:
            self._on_interrupt()
            task.set_exception(AccelError("this call was interrupted by Ctrl-C"))
            self._retire(task)
            raise
        finally:
            self._calling_back = outer

    def _retire(self, task: Task) -> None:
        self._unfinished.discard(task)
        self._on_change()

    def _ensure_worker(self) -> "queue.SimpleQueue[bool]":
        """Starts the background thread if there is none, and returns its wake-up queue."""
        with self._worker_lock:
            if self._worker is None:
                wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
                # The thread must be a daemon. Python joins other threads before it runs the exit
                # hooks, and it is an exit hook that ends this one.
                thread = threading.Thread(target=self._work, args=(wakeups,), name=_THREAD_NAME)
                thread.daemon = True
                thread.start()
                self._worker = thread, wakeups
            return self._worker[1]

    def _work(self, wakeups: "queue.SimpleQueue[bool]") -> None:
        """Runs the background thread. Entering `with self:` is what runs the queued calls."""
        while wakeups.get():
            if self._unfinished:
                with self:
                    pass
