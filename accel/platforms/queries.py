"""Answers the questions that frameworks ask at start-up, without initialising a driver."""

from packaging.version import InvalidVersion, Version

from ..base import torch_build
from ..errors import PlatformError
from . import registry


def select_backend() -> str:
    """Returns the backend name to pass to `torch.distributed.init_process_group` on this machine.

    On the CPU the name is "accel", and this call registers that backend with torch.
    """
    return registry.current_platform().select_backend()


def is_torch_cuda_available() -> bool:
    """Returns whether torch's "cuda" device is usable. As in torch, that includes AMD's GPUs."""
    return registry.serves_device_type("cuda")


def is_torch_npu_available() -> bool:
    """Returns whether torch's "npu" device (Huawei Ascend) is usable."""
    return registry.serves_device_type("npu")


def is_torch_equal_or_newer(version: str) -> bool:
    """Returns whether the installed torch is at least `version`, comparing as pip does.

    Nightlies and release candidates of 2.9 are older than "2.9". Pass "2.9.0.dev" to include them.
    """
    if not isinstance(version, str):
        raise TypeError(f"version must be a string such as '2.10', not {version!r}")
    try:
        wanted = Version(version)
    except InvalidVersion:
        raise ValueError(f"{version!r} is not a version such as '2.10' or '2.9.0.dev'") from None
    installed = torch_build.version()
    if installed is None:
        raise PlatformError("torch is not installed")
    return Version(installed) >= wanted
