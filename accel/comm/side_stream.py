"""The stream on which a group's asynchronous calls run on a device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .call_queue import Job


class Mark(NamedTuple):
    """The end of a call on the side stream."""

    event: Any
    captured: bool


class SideStream:
    def __init__(self, device: torch.device, on_change: Callable[[], None]) -> None:
        """`on_change` follows `last`."""
        self.device, self._on_change = device, on_change
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        #: The latest call, until the caller's stream has been made to wait for it.
        self.last: Mark | None = None

    @staticmethod
    def is_offered_by(device: torch.device) -> bool:
        return hasattr(getattr(torch, device.type, None), "Stream")

    def current(self) -> Any:
        """A context in which this is the current stream."""
        return self._module.stream(self._stream)

    def run(self, job: Job, tensors: Sequence[torch.Tensor]) -> tuple[Any, Mark]:
        """Queues `job` behind the caller's stream. `tensors` are those it shares with that one."""
        self._stream.wait_stream(self._module.current_stream(self.device))
        for tensor in tensors:
            if tensor.device == self.device:
                tensor.record_stream(self._stream)
        try:
            with self.current():
                result = job()
        finally:
            mark = self.last = Mark(self._stream.record_event(), self._is_capturing())
            self._on_change()
        return result, mark

    def join(self, mark: Mark) -> None:
        """Makes the caller's stream wait for a call. The host does not."""
        # A graph cannot wait for what is outside it, nor the reverse. Capturing synchronises.
        if mark.captured == self._is_capturing():
            self._module.current_stream(self.device).wait_event(mark.event)
        if mark is self.last:
            self.last = None
            self._on_change()

    def _is_capturing(self) -> bool:
        return bool(getattr(self._module, "is_current_stream_capturing", bool)())
