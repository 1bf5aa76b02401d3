"""torch's tiled attention for the CPU. Importing this does not import torch."""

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

        q, k, v = (t if _is_in_order(t) else t.contiguous() for t in call[:3])
        run = torch_internals.attention_kernel("flash_attention_for_cpu")
        found: Tensor = run(q, k, v, is_causal=call.is_causal, scale=call.scale)[0]
        return found


def _is_in_order(tensor: Tensor) -> bool:
    """The kernel also gives its result q's order, and misreads that if heads overlap."""
    *others, last = tensor.stride()
    return last == 1 and 1 not in others
