"""The CPU attention backend, which calls torch's flash attention kernel for the CPU.

Importing this module does not import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from accel.platforms.attention import AttentionBackend, AttentionCall

if TYPE_CHECKING:
    from torch import Tensor


class FlashAttention(AttentionBackend):
    name = "flash"

    def declines(self, call: AttentionCall) -> str | None:
        if not (call.q.numel() and call.k.numel()):
            return "a tensor is empty"
        if call.v.shape[3] != call.q.shape[3]:
            return "v's head size is not q's"
        return None

    def run(self, call: AttentionCall) -> Tensor:
        from accel.base import torch_internals

        q, k, v = (t if _has_safe_strides(t) else t.contiguous() for t in call[:3])
        run = torch_internals.attention_kernel("flash_attention_for_cpu")
        found: Tensor = run(q, k, v, is_causal=call.is_causal, scale=call.scale)[0]
        return found


def _has_safe_strides(tensor: Tensor) -> bool:
    """Returns whether the kernel can use `tensor` without a contiguous copy.

    The last dimension must have stride 1, and no other may. The kernel lays out its result in the
    same dimension order as q, and gets that wrong if two dimensions have stride 1, as in
    overlapping windows made by `unfold`.
    """
    *others, last = tensor.stride()
    return last == 1 and 1 not in others
