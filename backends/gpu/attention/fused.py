"""The "triton" attention backend: accel's own kernel, which can quantise its output."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from accel.platforms.attention import AttentionBackend, AttentionCall
from accel.platforms.platform import Platform

from ..common import triton_support

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_HEAD_SIZES = (16, 32, 64, 128)
# The kernels use 32-bit offsets within one head of one sequence.
_LONGEST_SPAN = 1 << 31
# On an H200, the kernel measured faster than torch's for decoding, which has few query rows for
# each key head, and for prompts up to this many keys and query-key scores.
_DECODING_ROWS, _MAX_KEYS, _MAX_SCORES = 16, 256, 1 << 21
# torch's kernels need a float8 cache converted first, which outweighs their speed on a few rows.
_MAX_FLOAT8_ROWS = 256


class TritonAttention(AttentionBackend):
    name = "triton"
    features = ("mask", "float8_cache")
    _is_steady = True

    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    def unusable_reason(self) -> str | None:
        return triton_support.missing_reason()

    def declines(self, call: AttentionCall) -> str | None:
        from accel.platforms.fp8 import is_native

        q, k, v = call[:3]
        if call.needs_gradient:
            return "it has no backward"
        if q.dtype.itemsize != 2:
            return "it takes only float16 and bfloat16"
        if q.shape[3] not in _HEAD_SIZES or v.shape[3] != q.shape[3]:
            return f"q and v must share one head size, which must be in {_HEAD_SIZES}"
        if not (q.numel() and k.numel()):
            return "a tensor is empty"
        if not all(map(is_plain, (q, k, v))):
            return "a head's values are not in order (stride 1), or span 2**31 elements or more"
        mask = call.attn_mask
        if mask is not None and not _is_readable(mask):
            return "the mask does not hold its own values, or spans 2**31 elements or more"
        if call.output_scale is not None and not is_native(
            self._platform, q.device, call.out_dtype
        ):
            return f"this GPU does not convert to {call.out_dtype}"
        for dtype in {k.dtype, v.dtype} - {q.dtype}:
            if not is_native(self._platform, q.device, dtype):
                return f"this GPU does not convert from {dtype}"
        return _too_old(self._platform, q.device)

    def is_slower(self, call: AttentionCall) -> str | None:
        """Returns why torch's kernels are faster for `call`, or None if this kernel is.

        Ignores `output_scale`, so that a call uses the same kernel with and without quantisation.
        """
        (batch, heads, length, _), (_, key_heads, keys, _) = call.q.shape, call.k.shape
        rows, seen = length * heads // key_heads, min(keys, length) if call.is_causal else keys
        has_float8 = call.k_scale is not None or call.v_scale is not None
        if rows <= (_MAX_FLOAT8_ROWS if has_float8 else _DECODING_ROWS):
            return None
        # torch's fast kernels decline an additive mask that is not in q's dtype.
        if call.attn_mask is not None and call.attn_mask.itemsize > call.q.itemsize:
            return None
        if seen > _MAX_KEYS:
            return f"torch's kernels are quicker for a prompt with more than {_MAX_KEYS} keys"
        if batch * key_heads * rows * seen > _MAX_SCORES:
            return "torch's kernels are quicker for this much work"
        return None

    def run(self, call: AttentionCall) -> Tensor:
        return self._prepare(call)(call)[0]

    def _prepare(self, call: AttentionCall) -> Callable[[AttentionCall], list[Tensor]]:
        from .prepared import prepare  # needs Triton

        return prepare(call)


def is_plain(tensor: Tensor) -> bool:
    """Returns whether the kernels can read `tensor` directly through its pointer and strides."""
    return tensor.stride(3) == 1 and _is_readable(tensor)


def _is_readable(tensor: Tensor) -> bool:
    fits = all(tensor.shape[axis] * tensor.stride(axis) < _LONGEST_SPAN for axis in (2, 3))
    return fits and tensor.data_ptr() != 0 and not tensor.is_neg()


@functools.cache
def _too_old(platform: Platform, device: torch.device) -> str | None:
    """Returns why the GPU is too old for the kernel (it lacks bfloat16), or None."""
    import torch

    if torch.bfloat16 in platform.supported_dtypes(device):
        return None
    return f"{platform.get_device_architecture(device)} is too old: the kernel needs bfloat16"
