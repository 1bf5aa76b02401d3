"""The GPU properties that determine the kernels' tiles and launch options."""

import functools
from typing import Any, NamedTuple

import torch


class Chip(NamedTuple):
    #: The number of SMs (compute units on AMD).
    processors: int
    #: The most shared memory that one program can use.
    shared_bytes: int
    supports_pdl: bool = False

    @property
    def has_ample_memory(self) -> bool:
        """Whether a program has at least an A100's shared memory."""
        return self.shared_bytes > 160 << 10

    @property
    def is_large(self) -> bool:
        """Whether the GPU has the shared memory and the copy engine of Hopper or Blackwell."""
        return self.shared_bytes >= 200 << 10


@functools.cache
def describe(device: torch.device) -> Chip:
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(gpu, "shared_memory_per_block_optin", 64 << 10)
    return Chip(gpu.multi_processor_count, shared_bytes, supports_pdl(gpu))


def supports_pdl(properties: Any) -> bool:
    """Returns whether the GPU supports programmatic dependent launch (NVIDIA sm_90 and newer)."""
    return not torch.version.hip and properties.major >= 9


def pdl_settings(is_supported: bool) -> dict[str, bool]:
    """Returns a kernel's `PDL` argument and its launch option, which Triton rejects on AMD."""
    return {"PDL": True, "launch_pdl": True} if is_supported else {"PDL": False}
