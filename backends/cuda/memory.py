"""Allocates and shares GPU memory between processes with the CUDA driver's IPC functions."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from typing import Any, ClassVar

from ..gpu.ipc.peer_memory import IpcHandle, PeerMemory


class CudaMemory(PeerMemory):
    target = "cuda"
    functions: ClassVar[dict[str, tuple[str, list[Any]]]] = {
        "allocate": ("cuMemAlloc_v2", [POINTER(c_void_p), c_size_t]),
        "fill": ("cuMemsetD8Async", [c_void_p, c_ubyte, c_size_t, c_void_p]),
        "copy": ("cuMemcpyDtoDAsync_v2", [c_void_p, c_void_p, c_size_t, c_void_p]),
        "free": ("cuMemFree_v2", [c_void_p]),
        "export": ("cuIpcGetMemHandle", [POINTER(IpcHandle), c_void_p]),
        "open": ("cuIpcOpenMemHandle_v2", [POINTER(c_void_p), IpcHandle, c_uint]),
        "close": ("cuIpcCloseMemHandle", [c_void_p]),
        "swap capture mode": ("cuThreadExchangeStreamCaptureMode", [POINTER(c_int)]),
    }

    def __init__(self) -> None:
        super().__init__(ctypes.CDLL("libcuda.so.1"))

    def _describe(self, code: int) -> str:
        text = c_char_p()
        self._library.cuGetErrorString(code, ctypes.byref(text))
        return (text.value or b"error %d" % code).decode()
