"""NVIDIA's GPUs, from its management library. Unlike CUDA, that is safe to use before a fork."""

import ctypes
import functools
from typing import Any, NamedTuple

from ..gpu.common.torch_view import Gpu

_NO_PERMISSION = 4
_TEXT_BYTES = 96


class Inventory(NamedTuple):
    #: The GPUs that this process may use, by nvidia-smi's numbers.
    gpus: dict[int, Gpu]
    #: Whether any is divided into MIG instances.
    partitioned: bool
    driver: str
    #: The newest CUDA that the driver runs.
    cuda: tuple[int, int]


class _NvmlError(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


@functools.cache
def inventory() -> Inventory | str:
    """What is installed, or why that cannot be told."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
        library.nvmlErrorString.restype = ctypes.c_char_p
        _call(library, "nvmlInit_v2")
        try:
            return _read(library)
        finally:
            library.nvmlShutdown()
    except (OSError, AttributeError, _NvmlError) as error:
        return str(error)


def _read(library: ctypes.CDLL) -> Inventory:
    gpus, partitioned = {}, False
    for index in range(_number(library, "nvmlDeviceGetCount_v2")):
        handle = ctypes.c_void_p()
        try:
            _call(library, "nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle))
        except _NvmlError as error:
            if error.code == _NO_PERMISSION:  # CUDA does not count it either
                continue
            raise
        gpus[index] = _describe(library, handle)
        current, pending = ctypes.c_uint(), ctypes.c_uint()
        # Fails, leaving zero, on a GPU that has no such mode.
        library.nvmlDeviceGetMigMode(handle, ctypes.byref(current), ctypes.byref(pending))
        partitioned |= bool(current.value)
    cuda = _number(library, "nvmlSystemGetCudaDriverVersion_v2")
    driver = _text(library, "nvmlSystemGetDriverVersion")
    return Inventory(gpus, partitioned, driver, (cuda // 1000, cuda % 1000 // 10))


def _describe(library: ctypes.CDLL, handle: ctypes.c_void_p) -> Gpu:
    major, minor = ctypes.c_int(), ctypes.c_int()
    capability = ctypes.byref(major), ctypes.byref(minor)
    _call(library, "nvmlDeviceGetCudaComputeCapability", handle, *capability)
    memory = (ctypes.c_ulonglong * 3)()  # total, free, used
    library.nvmlDeviceGetMemoryInfo(handle, memory)  # fails where the GPU shares the host's
    name = _text(library, "nvmlDeviceGetName", handle)
    uuid = _text(library, "nvmlDeviceGetUUID", handle).removeprefix("GPU-")
    return Gpu(name, major.value, minor.value, memory[0], uuid)


def _number(library: ctypes.CDLL, function: str) -> int:
    value = ctypes.c_int()
    _call(library, function, ctypes.byref(value))
    return value.value


def _text(library: ctypes.CDLL, function: str, *subject: Any) -> str:
    buffer = ctypes.create_string_buffer(_TEXT_BYTES)
    _call(library, function, *subject, buffer, _TEXT_BYTES)
    return buffer.value.decode(errors="replace")


def _call(library: ctypes.CDLL, function: str, *arguments: Any) -> None:
    if code := getattr(library, function)(*arguments):
        raise _NvmlError(code, f"{function}: {library.nvmlErrorString(code).decode()}")
