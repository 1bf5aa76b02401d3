"""Allocates GPU memory that other processes can map, through the vendor's IPC functions.

The memory does not come from torch's allocator, whose memory cannot always be shared (with
`expandable_segments`, for example).
"""

import abc
import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, ClassVar

from accel.errors import PlatformError

#: The driver's constants for opening a handle and for stream capture. CUDA and HIP use the same
#: values.
LAZY_ENABLE_PEER_ACCESS = 1
CAPTURE_MODE_RELAXED = 2


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class PeerMemory(abc.ABC):
    """A ctypes binding to the vendor's memory and IPC functions, which act on the current device.

    The CUDA and HIP functions differ in little but their names, so a subclass mostly supplies the
    `functions` table. A failed call raises PlatformError.
    """

    #: Triton's backend: "cuda" or "hip".
    target: ClassVar[str]
    #: Maps each action, such as "allocate", to the C function's name and argument types.
    functions: ClassVar[dict[str, tuple[str, list[Any]]]]
    #: The arguments that the "allocate" function takes after the address and the size.
    allocation_flags: ClassVar[tuple[int, ...]] = ()

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    @abc.abstractmethod
    def _describe(self, code: int) -> str: ...

    def allocate(self, nbytes: int) -> int:
        address = ctypes.c_void_p()
        self._call("allocate", address, nbytes, *self.allocation_flags)
        return address.value or 0

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        self._call("fill", address, 0, nbytes, stream)

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._call("copy", to, source, nbytes, stream)

    def free(self, address: int) -> None:
        self._call("free", address)

    def export(self, address: int) -> bytes:
        """Returns an IPC handle for an allocation, which another process can pass to `open`."""
        handle = IpcHandle()
        self._call("export", handle, address)
        return bytes(handle)

    def open(self, handle: bytes) -> int:
        """Maps another process's allocation from its IPC handle, and returns the local address."""
        address = ctypes.c_void_p()
        self._call("open", address, IpcHandle.from_buffer_copy(handle), LAZY_ENABLE_PEER_ACCESS)
        return address.value or 0

    def close(self, address: int) -> None:
        """Unmaps an address that `open` returned."""
        self._call("close", address)

    @contextlib.contextmanager
    def despite_capture(self) -> Iterator[None]:
        """Lets this thread allocate and use other streams while a graph is being captured."""
        mode = ctypes.c_int(CAPTURE_MODE_RELAXED)
        self._call("swap capture mode", mode)
        try:
            yield
        finally:
            self._call("swap capture mode", mode)

    def _call(self, action: str, *arguments: Any) -> None:
        name, types = self.functions[action]
        function = ctypes.CFUNCTYPE(ctypes.c_int, *types)((name, self._library))
        if code := function(*arguments):
            raise PlatformError(f"{name} failed: {self._describe(code)}")
