"""The attention backend that calls FlashInfer, if that is installed.

Importing this module imports neither FlashInfer nor torch.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
from typing import TYPE_CHECKING

from accel.platforms.attention import AttentionCall, widened
from accel.platforms.platform import Platform

from ..gpu.attention.libraries import LibraryAttention, without_unseen_keys
from ..gpu.attention.torch_kernels import aligned

if TYPE_CHECKING:
    from torch import Tensor

_HEAD_SIZES = (64, 128, 256)
# It computes offsets within one sequence in 32 bits.
_LONGEST_SPAN = 1 << 31
# It gives a hidden key the score -50,000, and applies the scale afterwards.
_LEAST_SCALE = 2.0**-8


class FlashInferAttention(LibraryAttention):
    """Calls FlashInfer once for each sequence. Its batched kernels must be planned on the host."""

    name, title = "flashinfer", "FlashInfer"
    _function = "single_prefill_with_kv_cache"

    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    def _lacks(self, call: AttentionCall) -> str | None:
        if call.q.shape[3] not in _HEAD_SIZES:
            return f"the head size must be in {_HEAD_SIZES}"
        if any(
            t.shape[axis] * t.stride(axis) >= _LONGEST_SPAN for t in call[:3] for axis in (1, 2)
        ):
            return "a sequence spans 2**31 elements or more"
        if call.scale < _LEAST_SCALE:
            return f"it would not hide masked keys under a scale below {_LEAST_SCALE}"
        if not _can_get_kernels():
            return "it needs nvcc, or the package flashinfer-jit-cache"
        return None if self._platform.has_device_capability(80, call.q.device) else "it needs sm_80"

    def is_slower(self, call: AttentionCall) -> str | None:
        if call.q.shape[0] > 1:
            return "accel calls it once for each sequence"
        return (
            None
            if _reads_float8(call)
            else "torch's kernels also read this cache, and need no compiler"
        )

    def run(self, call: AttentionCall) -> Tensor:
        import torch

        call = without_unseen_keys(call if _reads_float8(call) else widened(call))
        # It takes scales only as Python numbers, which the host would have to wait for.
        q = call.q if call.k_scale is None else call.q * call.k_scale.view(())
        q, k, v = map(aligned, (q.transpose(1, 2), call.k, call.v))
        options = {"causal": call.is_causal, "sm_scale": call.scale, "kv_layout": "HND"}
        results = [
            self._load()(*each, **options, backend="fa2") for each in zip(q, k, v, strict=True)
        ]
        found = (torch.stack(results) if len(results) > 1 else results[0][None]).transpose(1, 2)
        return found if call.v_scale is None else found.mul_(call.v_scale.view(()))


def _reads_float8(call: AttentionCall) -> bool:
    """Returns whether it can read the cache as it is. A float16 q could not take k's scale."""
    import torch

    return call.q.dtype is torch.bfloat16 and call.k.dtype is call.v.dtype is torch.float8_e4m3fn


@functools.cache
def _can_get_kernels() -> bool:
    homes = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"
    compilers = "nvcc", *(f"{home}/bin/nvcc" for home in homes if home)
    return any(map(shutil.which, compilers)) or bool(
        importlib.util.find_spec("flashinfer_jit_cache")
    )
