"""The CPU attention backend, which calls torch's flash attention kernel for the CPU.

Importing this module does not import torch.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from accel.platforms.attention import AttentionBackend, AttentionCall, additive_mask, widened

from ..generic.attention import MathAttention

if TYPE_CHECKING:
    from torch import Tensor

# In float32 values, with AVX-512.
_WIDEST_VECTOR = 16


class FlashAttention(AttentionBackend):
    name = "flash"
    features = ("mask", "float8_cache")
    _is_steady = True

    def declines(self, call: AttentionCall) -> str | None:
        if not (call.q.numel() and call.k.numel()):
            return "a tensor is empty"
        if call.v.shape[3] != call.q.shape[3]:
            return "v's head size is not q's"
        if call.attn_mask is not None and call.attn_mask.requires_grad and call.needs_gradient:
            return "it has no gradient for the mask"
        return None

    def run(self, call: AttentionCall) -> Tensor:
        from accel.base import torch_internals

        call, mask = widened(call), additive_mask(call)
        # With fewer keys than a vector holds, the kernel takes a row of NaN for a masked row.
        if call.k.shape[2] < _WIDEST_VECTOR and _may_give_nan(call, mask):
            return MathAttention().run(call)
        q, k, v = (t if _has_safe_strides(t) else t.contiguous() for t in call[:3])
        run = torch_internals.attention_kernel("flash_attention_for_cpu")
        found: Tensor = run(q, k, v, is_causal=call.is_causal, attn_mask=mask, scale=call.scale)[0]
        return found


def _may_give_nan(call: AttentionCall, mask: Tensor | None) -> bool:
    """Returns whether q or k has a value that is not finite, or the mask has a NaN."""
    ends = [end.item() for tensor in call[:2] for end in tensor.detach().aminmax()]
    return not all(map(math.isfinite, ends)) or (mask is not None and bool(mask.isnan().any()))


def _has_safe_strides(tensor: Tensor) -> bool:
    """Returns whether the kernel can use `tensor` without a contiguous copy.

    The last dimension must have stride 1, and no other may. The kernel lays out its result in the
    same dimension order as q, and gets that wrong if two dimensions have stride 1, as in
    overlapping windows made by `unfold`.
    """
    *others, last = tensor.stride()
    return last == 1 and 1 not in others
