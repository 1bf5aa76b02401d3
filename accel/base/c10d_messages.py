"""Tells which of torch's sends and receives the threads are blocked in.

The flight recorder leaves out gloo's, and NCCL's while two ranks connect. So the methods that start
and await them are wrapped, and a wrapper's frame shows its message to any other thread.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch.distributed import ProcessGroup, Work

from . import c10d_works
from .torch_internals import never_traced


class Message(NamedTuple):
    #: The id of the group.
    identity: int
    is_send: bool
    #: A rank in the group, or None for any.
    peer: int | None
    tag: int


#: The wrapped methods, and their parameters.
_METHODS = {
    "send": ("tensors", "dstRank", "tag"),
    "recv": ("tensors", "srcRank", "tag"),
    "recv_anysource": ("tensors", "tag"),
}
_messages: "weakref.WeakKeyDictionary[Work, Message]" = weakref.WeakKeyDictionary()


@functools.cache
def wrap() -> None:
    for name in _METHODS:
        setattr(ProcessGroup, name, _wrapped(name, getattr(ProcessGroup, name)))


def _wrapped(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: ProcessGroup, *given: Any, **named: Any) -> Any:
        # `blocked` reads the arguments from another thread.
        work = original(self, *given, **named)
        # Only on the CPU does waiting block the thread. accel's own backend records that itself.
        tensors = given[0] if given else named.get("tensors")
        if isinstance(tensors, (list, tuple)) and tensors[0].is_cpu and c10d_works.is_torchs(work):
            _messages[work] = _message(name, self, given, named)
            _wrap_wait()
        return work

    # torch's C++ takes this for a Python subclass's override, and calls it again, unless the
    # running frame has the method's name.
    method.__code__ = method.__code__.replace(co_name=name)
    return never_traced(functools.update_wrapper(method, original))


def _message(name: str, group: ProcessGroup, given: Sequence[Any], named: Any) -> Message:
    values = dict(zip(_METHODS[name], given, strict=False), **named)
    peer = values.get("dstRank", values.get("srcRank"))
    return Message(id(group), name == "send", peer, values.get("tag", 0))


@functools.cache
def _wrap_wait() -> None:
    """Wraps `Work.wait`. That slows every wait a little, so the first message on gloo does it."""
    original = Work.wait

    def wait(self: Work, *given: Any, **named: Any) -> bool:
        # `blocked` reads this variable from another thread.
        message = _messages.get(self) if type(self) is Work else None  # noqa: F841
        return original(self, *given, **named)

    Work.wait = never_traced(functools.update_wrapper(wait, original))  # type: ignore[method-assign]


def blocked() -> Iterator[tuple[int, FrameType, Message]]:
    """Yields each blocked thread's id, with its innermost frame and its message."""
    for thread, frame in sys._current_frames().items():
        name = frame.f_code.co_name if frame.f_globals is globals() else None
        if name in _METHODS:
            arguments = map(frame.f_locals.__getitem__, ("self", "given", "named"))
            yield thread, frame, _message(name, *arguments)
        elif name == "wait" and (message := frame.f_locals.get("message")):
            yield thread, frame, message
