"""Starts asynchronous calls, and implements the `torch.distributed.Work` that they return."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..base.c10d_works import VisibleWork
from ..base.torch_internals import never_traced
from ..errors import AccelError, CollectiveTimeoutError
from . import order
from .call_queue import CallQueue
from .communicator import Communicator
from .promise import Promise
from .side_stream import Mark, SideStream
from .task import Plan, Task

_NO_LIMIT = timedelta(0)
_init_work = dist.Work.__init__


def start(comm: Communicator, plan: Plan, for_cpp: bool = False) -> dist.Work:
    """Starts `plan` asynchronously, and returns its `Work`. The `Work` reports the job's errors.

    A call on CPU data goes to the group's call queue, and a call on an accelerator to the group's
    side stream. On a device without streams, the call runs synchronously. Pass `for_cpp` if torch's
    C++ code, such as DDP, may read the future.
    """
    if (device := plan.device) is None:
        return OnHost(comm.submit(plan), comm.queue, for_cpp)
    try:
        if not SideStream.is_offered_by(device):
            return Finished(comm.run(plan))
        with comm.queue.turn(plan, can_vote=False):
            side = comm.side_stream(device)
            return _OnDevice(side, *side.run(plan.job, plan.tensors))
    except Exception as error:
        failed = Task(plan, True)
        failed.error, failed.has_run, failed.is_done = error, True, True
        return OnHost(failed, comm.queue, for_cpp)


class Finished(VisibleWork):
    """The `Work` of a call that has already completed."""

    def __init__(self, result: Any) -> None:
        _init_work(self)  # faster than `super()`
        self._result = result

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> Any:
        return self._result

    def make_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._result)
        return future


class _OnDevice(Finished):
    """The `Work` of a call on a side stream. As with NCCL, `wait` blocks a stream, not the host."""

    def __init__(self, side: SideStream, result: Any, mark: Mark) -> None:
        super().__init__(result)
        self._side, self._mark = side, mark

    @never_traced
    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        self._side.join(self._mark)
        return True

    def is_completed(self) -> bool:
        return bool(self._mark.event.query())

    def result(self) -> Any:
        self.wait()
        return self._result

    def make_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._side.device])
        with self._side.current():
            future.set_result(self._result)
        return future


class OnHost(VisibleWork):
    """The `Work` of a task in the call queue. `wait` blocks the calling thread."""

    def __init__(self, task: Task, queue: CallQueue, for_cpp: bool) -> None:
        _init_work(self)
        self._task, self._queue, self._for_cpp = task, queue, for_cpp
        self._future: torch.futures.Future[Any] | None = None

    @never_traced
    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if not self._task.is_done and self._queue.is_inherited:
            raise AccelError("this process was forked from a rank, and cannot wait for its call")
        if not self._queue.wait(self._task, seconds):
            raise CollectiveTimeoutError(
                f"the call did not finish within {seconds:g} s; it is still running"
            )
        if self._task.error is not None:
            raise self._task.error
        order.note_wait(self._task.position)
        return True

    def is_completed(self) -> bool:
        # This takes no lock, as Ctrl-C in a polling loop could leave one held.
        return self._task.has_run and (self._future is None or self._future.done())

    def exception(self) -> BaseException | None:
        return self._task.error

    def result(self) -> Any:
        self.wait()
        return self._task.result

    @never_traced
    def make_future(self) -> torch.futures.Future[Any]:
        with order.lock:
            if self._future is None:
                task, promise = self._task, Promise(self._for_cpp)
                self._future = promise.future
                self._queue.when_run(task, lambda: promise.keep(task.result, task.error))
        return self._future

    def when_done(self, callback: Callable[[], None]) -> None:
        with order.lock:
            if not self._task.has_run:
                return self._task.on_run.append(callback)
        callback()
