"""Questions that frameworks ask at start-up. None of them starts a driver."""

from packaging.version import InvalidVersion, Version

from ..base import torch_build
from ..errors import PlatformError
from . import registry


def select_backend() -> str:
    """The current platform's backend, for `torch.distributed.init_process_group`.

    On the CPU that is "accel", which this registers with torch.
    """
    return registry.current_platform().select_backend()


def is_torch_cuda_available() -> bool:
    """Whether torch's "cuda" device works here. As in torch, that includes AMD's GPUs."""
    return registry.serves_device_type("cuda")


def is_torch_npu_available() -> bool:
    """Whether torch's "npu" device works here."""
    return registry.serves_device_type("npu")


def is_torch_equal_or_newer(version: str) -> bool:
    """Compares as pip does, so "2.9.0.dev" takes in the nightlies and candidates of 2.9."""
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
