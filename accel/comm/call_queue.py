"""Runs a group's collectives one at a time, in the order that `order.py` gives them.

A thread must hold the queue's turn to run a collective. Callbacks run without it, and only on the
queue's background threads, so one that blocks never stops a collective from running.
"""

import bisect
import collections
import threading
import time
from collections.abc import Callable

from ..base.signals import HeldSignals
from ..errors import AccelError
from . import order
from .chooser import Chooser, Group
from .naps import Naps
from .task import Plan, Task

_THREAD_NAME = "accel-async"
# How long `stop` waits for the background threads. If a group is closed during a call, the call
# ends as soon as failure detection has finished, which takes less time than this.
_EXIT_WAIT_SECONDS = 2
# More background threads are started while callbacks block, but only this many stay.
_SPARE_THREADS = 2
_NO_PLAN = Plan(lambda: None)


def is_background() -> bool:
    """Returns whether this is a queue's background thread, which runs while the caller computes."""
    return threading.current_thread().name == _THREAD_NAME


class CallQueue:
    """Orders one group's calls. The user's threads and the background threads all use it.

    A synchronous call runs inside `with queue.turn():`, which is reentrant. `submit` queues an
    asynchronous call. Any thread that waits in the queue runs the asynchronous calls ahead of it,
    which is faster than waiting for a background thread to wake up.
    """

    #: Whether this is a forked child's copy of its parent's queue, whose threads it does not have.
    is_inherited = False

    def __init__(self, group: Group, on_change: Callable[[], None]) -> None:
        """`on_change` is called, with `order.lock` held, whenever `is_idle()` may have changed."""
        self._group, self._on_change = group, on_change
        self.chooser = Chooser(group)
        #: The last integer of the running call's signature. See `Signature.pack`.
        self.context = 0
        self._changed = threading.Condition(order.lock)
        #: The tasks that are waiting to run, by position.
        self._queued: list[Task] = []
        #: The thread that holds the turn, and its task. There is no task during a vote.
        self._holder: int | None = None
        self._running: Task | None = None
        #: The asynchronous tasks that are not done, and those whose futures are due.
        self.unfinished: set[Task] = set()
        self._to_complete: collections.deque[Task] = collections.deque()
        self._completing = 0
        #: The background threads, and how many of them are not in a callback.
        self._threads: set[threading.Thread] = set()
        self._available = 0
        self._naps = Naps()

    def is_idle(self) -> bool:
        """Returns whether a new call could run at once."""
        return self._holder is None and not self._queued and not order.has_callbacks()

    def is_held_by_this_thread(self) -> bool:
        return self._holder == threading.get_ident()

    def pending(self) -> list[Task]:
        """Returns the asynchronous tasks that have not run yet."""
        with order.lock:
            return [task for task in self.unfinished if not task.has_run]

    def turn(self, plan: Plan = _NO_PLAN, can_vote: bool = True) -> "Turn":
        """Returns a context in which this thread may run a call, after the group's earlier ones."""
        return Turn(self, Task(plan, False, can_vote))

    def submit(self, plan: Plan) -> Task:
        """Queues a call on CPU data. If this thread holds the turn, runs it at once instead."""
        task = Task(plan, True)
        if self.is_held_by_this_thread():
            try:
                task.result = plan.job()
            except Exception as error:
                task.error = error
            task.has_run = task.is_done = True
            return task
        signals = HeldSignals()
        try:
            nbytes = task.pin()
            with order.lock:
                self.unfinished.add(task)
                order.add_call(task.position)
                bisect.insort(self._queued, task)
                if self._naps.covers(nbytes, is_alone=len(self._queued) == 1):
                    self._on_change()
                else:
                    self.wake()
        finally:
            signals.release()
        return task

    def wait(self, task: Task, seconds: float | None = None) -> bool:
        """Waits for `task` for at most `seconds`, and returns whether it is done.

        As on gloo, that includes its callbacks, unless the caller is a callback itself. If there is
        no time limit, this thread may run the task.
        """
        is_callback = order.current.strand.origin is not None

        def is_over() -> bool:
            return task.has_run if is_callback else task.is_done

        if is_over():
            return True
        if self.is_held_by_this_thread() and not task.has_run:
            raise AccelError("deadlock: wait() was called from inside a call of the same group")
        task.is_awaited = True
        if seconds is None:
            self.await_run(task)
            if is_over():
                return True
        with order.lock:
            self._naps.end()
            return self._changed.wait_for(is_over, seconds)

    def await_run(self, task: Task) -> None:
        """Waits until the job of `task` has run, and not for its callbacks."""
        signals = HeldSignals()
        try:
            self._work_until(lambda: task.has_run)
        finally:
            signals.release()

    def when_run(self, task: Task, complete: Callable[[], None]) -> None:
        """Calls `complete` once `task` has run: now, or later on a background thread."""
        with order.lock:
            if not task.has_run:
                task.complete = complete
                return self._naps.end()
        complete()

    def settle(self) -> None:
        """Votes, because the ranks did not agree to run this call. Returns when it may be retried.

        A reducer calls this if `signature.is_dispute`. Other calls may run in the meantime.
        """
        task = self._running
        if task is None:
            return  # the call is itself a vote, which the peers will now join
        # The task's job is on this thread's stack, so no other thread may run it. If this is a
        # background thread, it is not available until then, and `wake` may start another.
        is_serving = is_background() and order.current.strand.origin is None
        with order.lock:
            task.is_async, self.chooser.is_disputed = False, True
            self._holder = self._running = None
            self._available -= is_serving
            # The task must be back in the queue before another thread can vote.
            bisect.insort(self._queued, task)
        try:
            self.take_turn(task)
        finally:
            with order.lock:
                self._available += is_serving
        self._group.check_usable()  # the vote may have failed the group

    def take_turn(self, task: Task) -> None:
        """Waits until the synchronous `task` is next, and takes the turn for it."""
        try:
            with order.lock:
                if self.is_idle() and not self.chooser.is_disputed:
                    return self._start(task)
                # A handler of SIGINT gets here while its own thread is waiting for the turn.
                callers = [other.caller for other in self._queued if other is not task]
                if task.caller and task.caller in callers:
                    raise AccelError("a collective is already running on this group")
                if task not in self._queued:
                    bisect.insort(self._queued, task)
                self.wake()
            self._work_until(lambda: False, task)
        except BaseException:
            # The peers may be in this call, and would pair it with this rank's next one.
            self._group.break_off()
            with order.lock:
                if task in self._queued:
                    self._queued.remove(task)
                self.end_turn(task)
            raise
        if task.error is not None:
            self.end_turn(task)
            raise task.error

    def end_turn(self, task: Task | None) -> None:
        """Gives up the turn, if this thread holds it for `task`."""
        with order.lock:
            if self._running is task and self.is_held_by_this_thread():
                self._holder = self._running = None
            self.wake()

    def wake(self) -> None:
        """Makes the waiting threads look at the queue again. Hold `order.lock`."""
        self._on_change()
        if self._queued or self._to_complete:
            if self.unfinished and not self._available:
                self._start_thread()
            self._naps.end()
            self._changed.notify_all()

    def finish(self) -> None:
        """Waits for all submitted tasks, unless this thread holds the turn."""
        is_callback = order.current.strand.origin is not None
        while not self.is_held_by_this_thread():
            with order.lock:
                tasks = [task for task in self.unfinished if not (is_callback and task.has_run)]
            if not tasks:
                return
            for task in sorted(tasks):
                self.wait(task)

    def stop(self) -> None:
        """Ends the background threads once they have no more work. `submit` starts new ones."""
        with order.lock:
            threads, self._threads = self._threads, set()
            self._naps.end()
            self._changed.notify_all()
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        # A thread that holds the lock gets here if a group is garbage collected at that moment.
        if not self.is_held_by_this_thread() and not order.lock._is_owned():  # type: ignore[attr-defined]
            for thread in threads - {threading.current_thread()}:
                thread.join(max(0, deadline - time.monotonic()))

    def _start(self, task: Task | None) -> None:
        """Takes the turn for `task`, or for a vote. Hold `order.lock`."""
        self._holder, self._running = threading.get_ident(), task
        self.context = 0 if task is None else self.chooser.context_of(task)
        if task is None or not task.is_async:  # otherwise the queue was not idle before either
            self._on_change()

    def _work_until(
        self, is_over: Callable[[], object], own: Task | None = None, runs_all: bool = False
    ) -> None:
        """Runs asynchronous tasks and votes, until `is_over()` or it has taken the turn for `own`.

        Unless `runs_all`, it leaves the tasks of other strands to the background threads.
        """
        try:
            while self._await_work(is_over, own, runs_all):
                if self._running is None:
                    self.chooser.hold_vote(self._queued)
                    self.end_turn(None)
                elif self._running is own:
                    return
                else:
                    self._run(self._running)
                    if is_over():
                        return
        except BaseException:
            if self.is_held_by_this_thread() and (own is None or self._running is not own):
                self._group.break_off()
                if (task := self._running) is not None:
                    task.error = AccelError("this call was interrupted by Ctrl-C")
                    self._note_run(task)
                self.end_turn(task)
            raise

    def _await_work(self, is_over: Callable[[], object], own: Task | None, runs_all: bool) -> bool:
        """Waits until it can take the turn, for a task or a vote. Returns False if `is_over()`."""
        with order.lock:
            while not is_over():
                choice: Task | float | None = None
                if self._holder is None and self._queued:
                    is_completing = bool(self._completing or self._to_complete)
                    choice = self.chooser.next(self._queued, is_completing)
                if isinstance(choice, Task):
                    is_mine = runs_all or choice.strand is order.current.strand
                    if choice is own or (choice.is_async and is_mine):
                        self._start(choice)
                        self._queued.remove(choice)
                        return True
                    choice = None
                elif choice == 0:
                    self._start(None)
                    return True
                if not (runs_all and choice is None and self._naps.take()):
                    self._changed.wait(choice)
        return False

    def _run(self, task: Task) -> None:
        try:
            if task.error is None:
                task.result = task.plan.job()
        except Exception as error:
            task.error = error
        self._note_run(task)

    def _note_run(self, task: Task) -> None:
        """Ends the turn of an asynchronous task, and arranges for its future to be completed."""
        task.unpin()
        task.notify()
        # The job holds the group. If that is the last reference, it must be dropped after the lock.
        with order.lock:
            plan, task.plan, task.has_run = task.plan, _NO_PLAN, True
            if task.complete is None:
                self._retire(task)
            else:
                task.plan = plan
                self._to_complete.append(task)
            self.end_turn(task)
            self._changed.notify_all()
        task.notify()  # for any function that was added meanwhile

    def _retire(self, task: Task) -> None:
        task.is_done = True
        self.unfinished.discard(task)
        order.remove_call(task.position)

    def _start_thread(self) -> None:
        # The thread must be a daemon. Python joins other threads before it runs the exit hooks, and
        # it is an exit hook that ends this one.
        thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=True)
        self._threads.add(thread)
        self._available += 1
        thread.start()

    def _serve(self) -> None:
        """Runs a background thread."""
        me = threading.current_thread()

        def may_exit() -> bool:
            is_surplus = me not in self._threads or self._available > _SPARE_THREADS
            return is_surplus and not self._queued and not self._to_complete

        while True:
            self._work_until(lambda: self._to_complete or may_exit(), runs_all=True)
            with order.lock:
                if may_exit():
                    self._threads.discard(me)
                    self._available -= 1
                    return
            self._complete_next()

    def _complete_next(self) -> None:
        """Completes one future, if any is due. Another thread takes over, in case it blocks."""
        with order.lock:
            if not self._to_complete:
                return
            task = self._to_complete.popleft()
            self._available, self._completing = self._available - 1, self._completing + 1
            self.wake()
        try:
            assert task.complete is not None
            with order.completing(task.position):
                task.complete()
        finally:
            with order.lock:
                self._available, self._completing = self._available + 1, self._completing - 1
                self._retire(task)
                self._changed.notify_all()
            task.plan, task.complete = _NO_PLAN, None


class Turn:
    """The context in which a thread runs a synchronous call. See `CallQueue.turn`."""

    __slots__ = ("_queue", "_signals", "_task")

    def __init__(self, queue: CallQueue, task: Task) -> None:
        self._queue, self._task = queue, task
        self._signals: HeldSignals | None = None

    def __enter__(self) -> None:
        if self._queue.is_held_by_this_thread():
            return
        self._signals = HeldSignals()
        try:
            self._queue.take_turn(self._task)
        except BaseException:
            self._signals.release()
            raise

    def __exit__(self, *exception: object) -> None:
        if self._signals is not None:
            self._queue.end_turn(self._task)
            self._signals.release()
