"""The GPU that a rank reduces on."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accel.base import torch_internals
from accel.errors import PlatformError

from ..common import triton_support
from .peer_memory import PeerMemory


class Device:
    def __init__(self, index: int, memory: PeerMemory) -> None:
        """Raises PlatformError if the kernels cannot be compiled here."""
        if reason := triton_support.missing_reason():
            raise PlatformError(reason)
        self.where, self.memory = torch.device("cuda", index), memory
        properties = torch_internals.gpu_properties()[index]
        self.uuid: str = str(properties.uuid)
        self.processors: int = properties.multi_processor_count
        self.starts_early = starts_early(properties)
        self._last_stream: torch.cuda.Stream | None = None

    def can_reach(self, uuid: str) -> bool:
        """For a GPU that this process does not see, only mapping its memory tells."""
        visible = [str(properties.uuid) for properties in torch_internals.gpu_properties()]
        if uuid == self.uuid or uuid not in visible:
            return True
        return torch.cuda.can_device_access_peer(self.where.index, visible.index(uuid))

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For work that is no part of what the caller has queued, or is capturing."""
        with torch.cuda.device(self.where), self.memory.despite_capture():
            # Streams come from a pool, in turn.
            streams = {torch.cuda.Stream(), torch.cuda.Stream()} - {torch.cuda.current_stream()}
            with torch.cuda.stream(streams.pop()):
                yield

    def zero(self, address: int, nbytes: int) -> None:
        stream = torch.cuda.current_stream()
        self.memory.zero(address, nbytes, stream.cuda_stream)
        stream.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.where)

    def while_current(self, function: Callable[..., object], *arguments: object) -> None:
        with torch.cuda.device(self.where):
            function(*arguments)

    @contextlib.contextmanager
    def after_last_call(self) -> Iterator[None]:
        """Calls share the buffers, so one on another stream waits for the call before."""
        with torch.cuda.device(self.where):
            if not torch.cuda.is_current_stream_capturing():
                stream = torch.cuda.current_stream()
                if self._last_stream is not None and self._last_stream != stream:
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    def bytes_at(self, address: int, nbytes: int) -> torch.Tensor:
        layout = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        array = types.SimpleNamespace(__cuda_array_interface__=layout)
        return torch.as_tensor(array, device=self.where)

    def copy_aside(self, out: torch.Tensor, address: int) -> Callable[[], None]:
        """Beside what is queued next. Returns what makes the current stream wait for the copy."""
        side, current = self._side_stream, torch.cuda.current_stream()
        side.wait_stream(current)
        self.memory.copy(out.data_ptr(), address, out.nbytes, side.cuda_stream)
        return functools.partial(current.wait_event, side.record_event())

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        # Where a copy is a kernel, it must not queue behind a matmul's programs.
        return torch.cuda.Stream(self.where, priority=-1)


def starts_early(properties: Any) -> bool:
    """Whether the GPU has what CUDA calls programmatic dependent launch."""
    return not torch.version.hip and properties.major >= 9
