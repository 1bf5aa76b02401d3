"""torch's attention in plain operations, which any device can run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from accel.platforms.attention import AttentionBackend, AttentionCall

if TYPE_CHECKING:
    from torch import Tensor


class MathAttention(AttentionBackend):
    name = "math"

    def run(self, call: AttentionCall) -> Tensor:
        import torch

        from accel.base import torch_internals

        q, k, v, is_causal, scale, *_ = call
        run = torch_internals.attention_kernel("attention_math")
        # It computes in float32, which autocast would undo.
        with torch.autocast(q.device.type, enabled=False):
            found: Tensor = run(q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True)[0]
        return found
