"""The code that CUDA and ROCm share. Importing this module does not import torch.

- `quick`: quick-reduce, accel's own all-reduce kernels for the GPUs of one host.
- `sequence`: GPU-to-GPU transfers for the sequence-parallel matmuls.
- `matmul`: the matmul of the tensor-parallel linear layers.
- `ipc`: the shared GPU buffers and the failure detection that `quick` and `sequence` build on.
- `library`: the kernels around NCCL's and RCCL's calls.
- `attention`: the attention backends.
- `common`: helpers for device detection and for the Triton kernels.
"""

from __future__ import annotations

import abc
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from accel.base import host, log
from accel.errors import PlatformError
from accel.platforms.platform import Platform

from .common import torch_view, triton_support

if TYPE_CHECKING:
    from datetime import timedelta

    import torch
    from torch.distributed import ProcessGroup, Store

    from accel.comm.reducer import Reducer
    from accel.platforms.attention import AttentionBackend

    from .ipc.links import Links
    from .ipc.peer_memory import PeerMemory


class GpuPlatform(Platform):
    """The base class of the CUDA and ROCm platforms. torch calls both "cuda", with "nccl"."""

    device_type = "cuda"
    dist_backend = "nccl"
    # float8 is left out because NCCL would round to float8 after every addition.
    library_dtypes = (
        *("float16", "bfloat16", "float32", "float64"),
        *("int8", "uint8", "int32", "int64"),
    )
    library_averages = True
    _starts_on_selection = True
    loopback_environment: ClassVar[Mapping[str, str]] = {"NCCL_SOCKET_IFNAME": "lo"}

    def current_device_identity(self) -> str:
        """Returns a string that is equal on two ranks if NCCL sees them as sharing one GPU."""
        # NCCL treats ranks with different NCCL_HOSTID values as being on different hosts.
        return f"{os.environ.get('NCCL_HOSTID', '')}/{host.identity()}/{self._card()}"

    def reducers(self, group: ProcessGroup) -> Sequence[Reducer]:
        import torch

        from ..generic import accelerator
        from .ipc.device import Device
        from .library.reducers import GpuLibraryReducer, GpuOrderedReducer
        from .quick.reducer import QuickReducer

        index = torch.cuda.current_device()

        def open_device() -> Device:
            return Device(index, self.peer_memory(index))

        quick = functools.partial(QuickReducer, open_device=open_device, links=self._links(index))
        return accelerator.reducers(self, group, [quick], [GpuOrderedReducer], GpuLibraryReducer)

    def attention_backends(self) -> Sequence[AttentionBackend]:
        from .attention.fused import TritonAttention
        from .attention.torch_kernels import CudnnAttention, EfficientAttention, FlashAttention

        cudnn = [CudnnAttention(self)] if self.is_cuda() else []
        others = *cudnn, FlashAttention(), EfficientAttention(), *super().attention_backends()
        return [TritonAttention(self), *others]

    def quantize_heads(
        self, values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        from .attention.quantizer import quantize_heads

        return quantize_heads(self, values, scale, dtype)

    def _encode_nvfp4(
        self, values: torch.Tensor, scale: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        from .attention.quantizer import encode_nvfp4

        return encode_nvfp4(values, scale)

    def _multiply_blocks(
        self, lefts: torch.Tensor, rights: torch.Tensor, out: torch.Tensor
    ) -> None:
        if reason := triton_support.missing_reason():
            log.warn_once(f"a parallel linear layer's rows will depend on the batch: {reason}")
            return super()._multiply_blocks(lefts, rights, out)
        from .matmul.launches import multiply

        multiply(lefts, rights, out)

    def _has_started(self) -> bool:
        return torch_view.has_started()

    @abc.abstractmethod
    def peer_memory(self, index: int) -> PeerMemory:
        """Returns the vendor's functions for sharing the memory of device `index` with peers.

        Raises PlatformError if quick-reduce does not support that device.
        """

    @abc.abstractmethod
    def _card(self) -> str:
        """Returns what identifies the current GPU to the vendor's library, within one host."""

    @abc.abstractmethod
    def _links(self, index: int) -> Links:
        """Returns the NVLink or xGMI links of device `index`, as far as they can be found."""

    def create_backend(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        import torch.distributed as dist

        from accel.base import c10d_internals

        if not dist.is_nccl_available():
            raise PlatformError("this build of torch has no NCCL: use backend='gloo'")
        options = c10d_internals.with_timeout(dist.ProcessGroupNCCL.Options(), timeout)
        return dist.ProcessGroupNCCL(store, rank, size, options)
