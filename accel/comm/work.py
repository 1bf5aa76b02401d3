"""Asynchronous calls, and the `Work` that stands for one."""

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
    """A call whose arguments have been checked, and whose results have their memory."""

    #: Makes the call and returns its result. It reads no value before it runs.
    job: Job
    #: All that it reads or writes.
    tensors: Sequence[torch.Tensor] = ()


def start(comm: Communicator, plan: Plan, for_cpp: bool = False) -> dist.Work:
    """`for_cpp` says that torch's C++ code may be the one to read the future."""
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
    """As with a vendor's library, to wait is to order the current stream behind the call."""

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
                f"the call did not finish within {seconds:g} s; it goes on"
            )
        if self._future is not None:
            with contextlib.suppress(Exception):  # it follows the task at once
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
        if self._queue.is_mine():  # in a callback, which would keep the call from its turn
            self._queue.wait(self._task)
        if self._future is None:
            future: torch.futures.Future[Any] = torch.futures.Future()
            self._future = future
            if self._for_cpp:
                # C++ takes what `set_exception` stores for a value. A callback's error it does see.
                self._future = future.then(lambda done: done.value())
                # DDP's hooks chain their callbacks and drop the future. A running callback keeps
                # it alive, so it is also sealed just before the first of them.
                seal = functools.partial(self._queue.seal, self._task)
                weakref.finalize(self._future, seal).atexit = False
                self._future.add_done_callback(lambda _: seal())
            self._task.add_done_callback(lambda task: _pass_on(task, future))
        return self._future


def _pass_on(task: futures.Future[Any], future: torch.futures.Future[Any]) -> None:
    if (error := task.exception()) is None:
        future.set_result(task.result())
    else:
        future.set_exception(error)
