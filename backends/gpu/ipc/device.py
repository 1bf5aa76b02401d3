"""Wraps the stream and memory operations that the IPC code performs on this rank's GPU."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accel.base import torch_internals
from accel.errors import PlatformError

from ..common import chips, triton_support
from .peer_memory import PeerMemory


class Device:
    """This rank's GPU. Tests replace it with a CPU version, to run in Triton's interpreter."""

    def __init__(self, index: int, memory: PeerMemory) -> None:
        """Raises PlatformError if Triton is missing or too old."""
        if reason := triton_support.missing_reason():
            raise PlatformError(reason)
        self.torch_device, self.memory = torch.device("cuda", index), memory
        properties = torch_internals.gpu_properties()[index]
        self.uuid: str = str(properties.uuid)
        self.processors: int = properties.multi_processor_count
        self.supports_pdl = chips.supports_pdl(properties)
        self._index = index
        self._last_stream: torch.cuda.Stream | None = None
        self._last_handle: int | None = None
        # Prepared calls do not hold the group's turn. A signal's handler may nest them.
        self._lock = threading.RLock()

    def can_reach(self, uuid: str) -> bool:
        """Returns False if this GPU is known to have no peer access to the GPU with `uuid`.

        A GPU that is hidden from this process counts as reachable, because the only way to find out
        is to try mapping its memory.
        """
        visible = [str(properties.uuid) for properties in torch_internals.gpu_properties()]
        if uuid == self.uuid or uuid not in visible:
            return True
        return torch.cuda.can_device_access_peer(self.torch_device.index, visible.index(uuid))

    @contextlib.contextmanager
    def setup_stream(self) -> Iterator[None]:
        """Switches to a separate stream, for set-up work such as allocation and the self-test.

        That work is independent of what the caller has queued, and stays out of any CUDA graph that
        the caller is capturing.
        """
        with torch.cuda.device(self.torch_device), self.memory.despite_capture():
            # torch hands out streams round-robin from a pool, so a new one may be the current
            # stream. Of two new ones, at least one is not.
            streams = {torch.cuda.Stream(), torch.cuda.Stream()} - {torch.cuda.current_stream()}
            with torch.cuda.stream(stream := streams.pop()):
                stream.query()  # gives a new thread the context that the driver's functions need
                yield

    def zero(self, address: int, nbytes: int) -> None:
        """Fills device memory with zeros, and waits until that has finished."""
        stream = torch.cuda.current_stream()
        self.memory.zero(address, nbytes, stream.cuda_stream)
        stream.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def while_current(self, function: Callable[..., object], *arguments: object) -> None:
        """Calls `function(*arguments)` with this GPU as the current device."""
        with torch.cuda.device(self.torch_device):
            function(*arguments)

    @contextlib.contextmanager
    def after_last_call(self) -> Iterator[None]:
        """Makes this GPU current, and orders the enclosed launches after the previous collective.

        Collectives share the same buffers and must not overlap. So if the previous one used another
        stream, the current stream waits for that stream. No wait is added during graph capture.
        """
        with self._lock, torch.cuda.device(self.torch_device):
            if not torch.cuda.is_current_stream_capturing():
                stream = torch.cuda.current_stream()
                if self._last_stream is not None and self._last_stream != stream:
                    stream.wait_stream(self._last_stream)
                self._last_stream, self._last_handle = stream, stream.cuda_stream
            yield

    def launch_in_order(self, launch: Callable[..., None], *tensors: Any) -> None:
        """Makes a prepared launch within `after_last_call`, but skips that if it can."""
        with self._lock:
            if torch_internals.current_stream_handle(self._index) == self._last_handle:
                return launch(*tensors)
        with self.after_last_call():
            launch(*tensors)

    def bytes_at(self, address: int, nbytes: int) -> torch.Tensor:
        """Returns a uint8 tensor that views `nbytes` of device memory at `address`."""
        layout = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        array = types.SimpleNamespace(__cuda_array_interface__=layout)
        return torch.as_tensor(array, device=self.torch_device)

    def copy_async(self, out: torch.Tensor, address: int) -> Callable[[], None]:
        """Starts copying from `address` into `out` on a side stream.

        The copy follows the work already queued on the current stream, and overlaps with the work
        queued next. Returns a function that makes the current stream wait for the copy.
        """
        side, current = self._side_stream, torch.cuda.current_stream()
        side.wait_stream(current)
        self.memory.copy(out.data_ptr(), address, out.nbytes, side.cuda_stream)
        return functools.partial(current.wait_event, side.record_event())

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        # High priority: if the driver runs a copy as a kernel, it must not queue behind a matmul's
        # thread blocks.
        return torch.cuda.Stream(self.torch_device, priority=-1)
