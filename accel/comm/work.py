"""Starts asynchronous calls, and implements the `torch.distributed.Work` that they return."""

import contextlib
import functools
import os
import weakref
from collections.abc import Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..base.torch_internals import never_traced
from ..errors import AccelError, CollectiveTimeoutError
from .call_queue import CallQueue, Job, Task
from .communicator import Communicator
from .side_stream import Mark, SideStream

_NO_LIMIT = timedelta(0)


class Plan(NamedTuple):
    """A call that is ready to run: its arguments are checked, and its results are allocated."""

    #: Runs the collective and returns its result. No tensor's values are read before this runs, so
    #: an input may be the output of an earlier call that has not finished.
    job: Job
    #: Every tensor that the job reads or writes.
    tensors: Sequence[torch.Tensor] = ()


def start(comm: Communicator, plan: Plan, for_cpp: bool = False) -> dist.Work:
    """Starts `plan` asynchronously, and returns its `Work`. The `Work` reports the job's errors.

    A call on CPU data goes to the group's call queue, and a call on an accelerator to the group's
    side stream. On a device without streams, the call runs synchronously. Pass `for_cpp` if torch's
    C++ code, such as DDP, may read the future.
    """
    device = next((tensor.device for tensor in plan.tensors if not tensor.is_cpu), None)
    if device is None:
        return _OnHost(comm.submit(plan.job), comm.queue, for_cpp)
    try:
        if not SideStream.is_offered_by(device):
            return Finished(comm.run(plan.job))
        with comm.queue:
            side = comm.side_stream(device)
            return _OnDevice(side, *side.run(plan.job, plan.tensors))
    except Exception as error:
        failed = Task()
        failed.set_exception(error)
        return _OnHost(failed, comm.queue, for_cpp)


class Finished(dist.Work):
    """The `Work` of a call that has already completed."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self._result = result

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> Any:
        return self._result

    def get_future(self) -> torch.futures.Future[Any]:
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

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._side.device])
        with self._side.current():
            future.set_result(self._result)
        return future


class _OnHost(dist.Work):
    """The `Work` of a task in the call queue. `wait` blocks the calling thread."""

    def __init__(self, task: Task, queue: CallQueue, for_cpp: bool) -> None:
        super().__init__()
        self._task, self._queue, self._for_cpp = task, queue, for_cpp
        self._future: torch.futures.Future[Any] | None = None
        self._pid = os.getpid()

    @never_traced
    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if not self._task.done() and os.getpid() != self._pid:
            raise AccelError("this process was forked from a rank, and cannot wait for its call")
        if not self._queue.wait(self._task, seconds):
            raise CollectiveTimeoutError(
                f"the call did not finish within {seconds:g} s; it is still running"
            )
        if self._future is not None:
            # The future completes just after the task. The task raises any error, below.
            with contextlib.suppress(Exception):
                self._future.wait()
        self._task.result()
        return True

    def is_completed(self) -> bool:
        return self._task.done() and (self._future is None or self._future.done())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._task.exception() if self._task.done() else None

    def result(self) -> Any:
        self.wait()
        return self._task.result()

    @never_traced
    def get_future(self) -> torch.futures.Future[Any]:
        # Inside a callback this thread holds the queue's lock, so no other thread can run the task.
        # Run it now, or waiting on the future would deadlock.
        if self._queue.is_held_by_this_thread():
            self._queue.wait(self._task)
        if self._future is None:
            future: torch.futures.Future[Any] = torch.futures.Future()
            self._future = future
            if self._for_cpp:
                # C++ would mistake an exception stored by `set_exception` for the result. It does
                # see an error that a callback raises, so chain a callback that raises it again.
                self._future = future.then(lambda done: done.value())
                # DDP's hooks attach their callbacks and then drop the future, so seal the task when
                # the future is collected. A running callback keeps the future alive, so also seal
                # the task just before the first callback runs.
                seal = functools.partial(self._queue.seal, self._task)
                weakref.finalize(self._future, seal).atexit = False
                self._future.add_done_callback(lambda _: seal())
            self._task.add_done_callback(lambda task: _copy_outcome(task, future))
        return self._future


def _copy_outcome(task: futures.Future[Any], future: torch.futures.Future[Any]) -> None:
    if (error := task.exception()) is None:
        future.set_result(task.result())
    else:
        future.set_exception(error)
