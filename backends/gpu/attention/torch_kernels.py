"""Attention backends that call torch's cuDNN, flash and memory-efficient kernels."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

from accel.platforms.attention import AttentionBackend, AttentionCall, additive_mask, widened
from accel.platforms.platform import Platform

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_ALIGNMENT = 16
# The version on which masks of -inf were tested, whole rows and whole blocks of them too.
_CUDNN_WITH_MASKS = 91900


class _TorchKernel(AttentionBackend):
    """A backend for one of torch's kernels, which asks torch whether the kernel supports a call."""

    #: The largest element size, in bytes, that the kernel supports.
    _widest_bytes = 2
    features: Collection[str] = ("float8_cache",)
    _is_steady = True

    def declines(self, call: AttentionCall) -> str | None:
        from torch.backends import cuda

        if call.q.itemsize > self._widest_bytes:
            return f"it does not take {call.q.dtype}"
        if not (call.q.numel() and call.v.numel()):
            return "a tensor is empty"
        if (call.q.shape[3] | call.v.shape[3]) * call.q.itemsize % _ALIGNMENT:
            return f"a head's size is not a multiple of {_ALIGNMENT} bytes"
        mask = call.attn_mask
        if mask is not None and mask.requires_grad and call.needs_gradient:
            return "it has no gradient for the mask"
        if mask is not None and mask.is_floating_point() and mask.dtype is not call.q.dtype:
            return "it takes an additive mask only in q's dtype"
        # Only the shapes matter here, so a float8 cache need not be converted.
        alike = (
            t if t.dtype is call.q.dtype else t.new_empty(t.shape, dtype=call.q.dtype)
            for t in self._probe_inputs(call)
        )
        q, k, v = map(aligned, alike)
        params = cuda.SDPAParams(q, k, v, None, 0.0, call.is_causal, q.shape[1] != k.shape[1])
        # torch can print why it rejects a call, but does not return the reason.
        test = f"can_use_{self.name}_attention"
        if getattr(cuda, test)(params):
            return None
        return f"torch.backends.cuda.{test} refuses this call; its debug=True option prints why"

    def _probe_inputs(self, call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the q, k and v with which to ask torch whether the kernel supports `call`."""
        return call[:3]


class CudnnAttention(_TorchKernel):
    name = "cudnn"
    features = ("mask", "float8_cache")

    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    def declines(self, call: AttentionCall) -> str | None:
        if call.attn_mask is not None and call.needs_gradient:
            return "its gradient may be NaN for a query that the mask leaves no key"
        if call.attn_mask is not None and _cudnn_version() < _CUDNN_WITH_MASKS:
            return "accel gives masks only to cuDNN 9.19 and newer"
        return super().declines(call)

    def is_slower(self, call: AttentionCall) -> str | None:
        is_recent = _is_hopper_or_later(self._platform, call.q.device)
        return None if is_recent else "torch prefers its flash kernel before sm_90"

    def run(self, call: AttentionCall) -> Tensor:
        options = _bias(call), call.needs_gradient, 0.0, call.is_causal
        return _run("cudnn_attention", *widened(call)[:3], *options, scale=call.scale)


class FlashAttention(_TorchKernel):
    name = "flash"

    def declines(self, call: AttentionCall) -> str | None:
        if call.is_causal and call.q.shape[2] != call.k.shape[2]:
            return "its causal mask needs as many queries as keys"
        return super().declines(call)

    def run(self, call: AttentionCall) -> Tensor:
        return _run("flash_attention", *widened(call)[:3], 0.0, call.is_causal, scale=call.scale)


class EfficientAttention(_TorchKernel):
    """torch's memory-efficient kernel. It lacks grouped-query support, so k and v are repeated."""

    name, _widest_bytes = "efficient", 4
    features = ("mask", "float8_cache")

    def run(self, call: AttentionCall) -> Tensor:
        q, k, v = widened(call)[:3]
        if (times := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(times, 1), v.repeat_interleave(times, 1)
        options = _bias(call), call.needs_gradient, 0.0, call.is_causal
        return _run("efficient_attention", q, k, v, *options, scale=call.scale)

    def _probe_inputs(self, call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
        # `run` makes the head counts equal by repeating k and v. Slicing q does so without a copy.
        return call.q[:, : call.k.shape[1]], call.k, call.v


@functools.cache
def _is_hopper_or_later(platform: Platform, device: torch.device) -> bool:
    return platform.has_device_capability(90, device)


def _cudnn_version() -> int:
    from torch.backends import cudnn

    try:
        return cudnn.version() or 0
    except RuntimeError:  # it does not fit this torch, or one of the GPUs
        return 0


def _bias(call: AttentionCall) -> Tensor | None:
    """Returns the call's mask as torch's kernels take it, with aligned rows."""
    if call.attn_mask is None:
        return None
    # torch expands a mask over the batch and the heads. Copy each distinct row only once.
    distinct = tuple(slice(None if stride else 1) for stride in call.attn_mask.stride()[:3])
    given = call.attn_mask if call.needs_gradient else call.attn_mask[distinct]
    mask, keys = additive_mask(call._replace(attn_mask=given)), call.k.shape[2]
    assert mask is not None
    rows = mask.new_empty(*mask.shape[:3], -(-keys // _ALIGNMENT) * _ALIGNMENT)[..., :keys]
    return rows.copy_(mask).expand(*call.q.shape[:3], keys)


def aligned(tensor: Tensor) -> Tensor:
    """Returns `tensor` if it is aligned, and otherwise a contiguous copy.

    Aligned means that the last stride is 1, and that the address and the other strides are
    multiples of 16 bytes. torch does not check all of this itself, and its kernels fault on a
    misaligned tensor.
    """
    import torch

    batch, head, token, value = tensor.stride()
    offsets = tensor.data_ptr() | (batch | head | token) * tensor.itemsize
    is_aligned = value == 1 and offsets % _ALIGNMENT == 0
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def _run(kernel: str, q: Tensor, k: Tensor, v: Tensor, *options: object, scale: float) -> Tensor:
    from accel.base import torch_internals

    run = torch_internals.attention_kernel(kernel)
    found: Tensor = run(aligned(q), aligned(k), aligned(v), *options, scale=scale)[0]
    return found
