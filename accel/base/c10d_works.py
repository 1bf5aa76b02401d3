"""Works around torch's handling of a `Work` that is written in Python.

Such a `Work` has a Python half and a C++ half, and C++ keeps only its own. If Python drops the
`Work` first, as DDP's `join` does, C++ waits for ever. torch avoids that for a `Work` that passes
through its C++ code, by wrapping it in a holder that keeps both halves. But the holder forwards
only some of the methods, and before torch 2.16 not even `is_completed`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup, Work

_FORWARDED = ("is_completed", "is_success", "exception", "result", "source_rank", "_source_rank")
# c10d::OpType::UNKNOWN
_UNKNOWN_TYPE = 100
# These are values of c10d::WorkResult.
_SUCCESS, _COMM_ERROR = 0, 2


class _Channel(threading.local):
    """Passes a `Work` through torch's C++ code, on one thread."""

    work: Work | None = None
    is_probing = False


_channel = _Channel()
# This is torch's own method, which `c10d_messages` may replace later.
_send = ProcessGroup.send
_NO_FUTURE: torch.futures.Future[Any] = torch.futures.Future()


class VisibleWork(Work):
    """The base class of accel's `Work`s. Subclasses implement `make_future`, not `get_future`."""

    def make_future(self) -> torch.futures.Future[Any]:
        raise NotImplementedError

    def when_done(self, callback: Callable[[], None]) -> None:
        """Calls `callback`, which must not block, as soon as the call has ended."""
        callback()

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def get_future_result(self) -> torch.futures.Future[int]:
        """Returns the future that torch's flight recorder waits for."""
        status: torch.futures.Future[int] = torch.futures.Future()
        self.when_done(lambda: status.set_result(_SUCCESS if self.is_success() else _COMM_ERROR))
        return status

    def get_future(self) -> torch.futures.Future[Any]:
        # This is the only method that every holder forwards and that does not block.
        if _channel.is_probing:
            _channel.work = self
            return _NO_FUTURE
        return self.make_future()


class _Courier(ProcessGroup):
    def send(self, *_: object) -> Work | None:  # type: ignore[override]
        work, _channel.work = _channel.work, None
        return work


def held(work: Work) -> Work:
    """Returns `work` in one of torch's holders, so that it may be handed to C++ and dropped."""
    see_through_holders()
    _channel.work = work
    return _send(_courier(), [], 0, 0)


@functools.cache
def _courier() -> _Courier:
    return _Courier(0, 1)  # type: ignore[call-arg]


@functools.cache
def see_through_holders() -> None:
    """Makes the holder of a `VisibleWork` forward all its methods. Other `Work`s are unaffected."""
    for name in _FORWARDED:
        setattr(Work, name, _forwarding(name, getattr(Work, name)))


def _forwarding(name: str, original: Callable[[Work], Any]) -> Callable[[Work], Any]:
    def method(work: Work) -> Any:
        inner = inside(work)
        if inner is None or getattr(type(inner), name) is method:
            return original(work)
        return getattr(inner, name)()

    return method


def is_torchs(work: object) -> bool:
    """Returns whether `work` is from one of torch's backends. Those give it a type."""
    return type(work) is Work and work._get_op_type() != _UNKNOWN_TYPE  # type: ignore[attr-defined]


def inside(work: Work) -> Work | None:
    """Returns the `VisibleWork` that `work` holds, if any."""
    if type(work) is not Work or is_torchs(work):
        return None
    _channel.is_probing = True
    try:
        with contextlib.suppress(RuntimeError):
            work.get_future()
    finally:
        inner, _channel.work, _channel.is_probing = _channel.work, None, False
    return inner
