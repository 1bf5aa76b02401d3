"""Provides the fallback attention backend: torch's "math" kernel, which runs on any device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from accel.platforms.attention import AttentionBackend, AttentionCall, additive_mask, widened

if TYPE_CHECKING:
    from torch import Tensor


class MathAttention(AttentionBackend):
    name = "math"
    features = ("mask", "float8_cache", "torch.func")
    _is_steady = True

    def run(self, call: AttentionCall) -> Tensor:
        import torch

        from accel.base import torch_internals

        (q, k, v, is_causal, scale, *_), mask = widened(call), additive_mask(call)
        run = torch_internals.attention_kernel("attention_math")
        # The kernel computes in float32. Autocast would lower that precision, so turn it off.
        with torch.autocast(q.device.type, enabled=False):
            found: Tensor = run(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=True)[0]
        return found
