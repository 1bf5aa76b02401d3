"""Device memory that another process can map. It is not torch's, whose allocator may not share."""

import abc
import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, ClassVar

from accel.errors import PlatformError

#: The same in CUDA and HIP.
LAZY_ENABLE_PEER_ACCESS = 1
CAPTURE_MODE_RELAXED = 2


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class PeerMemory(abc.ABC):
    """Everything acts on the current device. The two vendors' calls differ in little but name."""

    #: Triton's name for the backend.
    target: ClassVar[str]
    #: By what it does, each function's name and its arguments' types.
    functions: ClassVar[dict[str, tuple[str, list[Any]]]]

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    @abc.abstractmethod
    def _allocate(self, address: ctypes.c_void_p, nbytes: int) -> None: ...

    @abc.abstractmethod
    def _describe(self, code: int) -> str: ...

    def allocate(self, nbytes: int) -> int:
        address = ctypes.c_void_p()
        self._allocate(address, nbytes)
        return address.value or 0

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        self._call("fill", address, 0, nbytes, stream)

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._call("copy", to, source, nbytes, stream)

    def free(self, address: int) -> None:
        self._call("free", address)

    def export(self, address: int) -> bytes:
        handle = IpcHandle()
        self._call("export", handle, address)
        return bytes(handle)

    def open(self, handle: bytes) -> int:
        address = ctypes.c_void_p()
        self._call("open", address, IpcHandle.from_buffer_copy(handle), LAZY_ENABLE_PEER_ACCESS)
        return address.value or 0

    def close(self, address: int) -> None:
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
