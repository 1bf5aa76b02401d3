"""What CUDA and ROCm share. Importing it does not import torch."""

from __future__ import annotations

import abc
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from accel.base import host
from accel.errors import PlatformError
from accel.platforms.platform import Platform

from .common import torch_view

if TYPE_CHECKING:
    from datetime import timedelta

    import torch
    from torch.distributed import ProcessGroup, Store

    from accel.comm.reducer import Reducer
    from accel.platforms.attention import AttentionBackend

    from .ipc.device import Device
    from .ipc.peer_memory import PeerMemory


class GpuPlatform(Platform):
    device_type = "cuda"
    dist_backend = "nccl"
    # Not float8: the library would round it after every addition.
    library_dtypes = (
        *("float16", "bfloat16", "float32", "float64"),
        *("int8", "uint8", "int32", "int64"),
    )
    library_averages = True
    loopback_environment: ClassVar[Mapping[str, str]] = {"NCCL_SOCKET_IFNAME": "lo"}

    def current_device_identity(self) -> str:
        address, uuid = torch_view.current_card()
        # NCCL goes by the address alone, even for MIG instances. AMD's partitions share the part
        # of it that torch shows, and some of AMD's cards have no UUID.
        card = (address or uuid) if self.is_cuda() else f"{address}/{uuid}"
        # The library takes ranks with different host ids for different machines.
        return f"{os.environ.get('NCCL_HOSTID', '')}/{host.identity()}/{card}"

    def reducers(self, group: ProcessGroup) -> Sequence[Reducer]:
        import torch

        from ..generic import accelerator
        from ..generic.ordered import OrderedReducer
        from .quick.reducer import QuickReducer

        device = functools.partial(self._quick_reduce_device, torch.cuda.current_device())
        quick = functools.partial(QuickReducer, open_device=device)
        return accelerator.reducers(self, group, before=[quick], after=[OrderedReducer])

    def attention_backends(self) -> Sequence[AttentionBackend]:
        from .attention.fused import TritonAttention
        from .attention.torch_kernels import CudnnAttention, EfficientAttention, FlashAttention

        cudnn = [CudnnAttention(self)] if self.is_cuda() else []
        torchs = *cudnn, FlashAttention(), EfficientAttention(), *super().attention_backends()
        return [TritonAttention(self), *torchs]

    def quantize_heads(
        self, values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        from .attention.fused import quantize_heads

        return quantize_heads(self, values, scale, dtype)

    @abc.abstractmethod
    def peer_memory(self, index: int) -> PeerMemory:
        """Raises PlatformError if quick-reduce does not serve that device."""

    def _quick_reduce_device(self, index: int) -> Device:
        from .ipc.device import Device

        return Device(index, self.peer_memory(index))

    def create_backend(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        import torch.distributed as dist

        from accel.base import torch_internals

        if not dist.is_nccl_available():
            raise PlatformError("this build of torch has no NCCL: use backend='gloo'")
        options = torch_internals.with_timeout(dist.ProcessGroupNCCL.Options(), timeout)
        return dist.ProcessGroupNCCL(store, rank, size, options)
