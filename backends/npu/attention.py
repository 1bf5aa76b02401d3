"""torch_npu's fused attention. Importing this imports neither that nor torch."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from accel.platforms.attention import AttentionBackend, AttentionCall

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# As torch_npu documents them.
_MOST_HEADS, _MOST_HEAD_SIZE, _LONGEST = 256, 768, 1 << 20
# This mode is causal from the top left, and takes a mask of one size for any lengths.
_CAUSAL_MODE, _MASK_SIZE = 2, 2048


class FusionAttention(AttentionBackend):
    name = "npu-fusion"

    def declines(self, call: AttentionCall) -> str | None:
        (_, heads, length, size), keys = call.q.shape, call.k.shape[2]
        if call.q.dtype.itemsize > 4:
            return "it does not take float64"
        if not (call.q.numel() and call.v.numel()):
            return "a tensor is empty"
        if heads > _MOST_HEADS or size > _MOST_HEAD_SIZE or max(length, keys) > _LONGEST:
            return f"it takes {_MOST_HEADS} heads of size {_MOST_HEAD_SIZE}, and {_LONGEST} tokens"
        if call.v.shape[3] > size:
            return "v's head size is above q's"
        return None

    def run(self, call: AttentionCall) -> Tensor:
        import torch

        q, k, v, is_causal, scale, *_ = call
        causal = {"atten_mask": _later(q.device), "sparse_mode": _CAUSAL_MODE} if is_causal else {}
        run = torch.ops.npu.npu_fusion_attention
        found: Tensor = run(q, k, v, q.shape[1], "BNSD", scale=scale, **causal)[0]
        return found


@functools.cache
def _later(device: torch.device) -> Tensor:
    """True hides a key."""
    import torch

    with torch.inference_mode(False):  # a later call may save it for its backward
        shape = _MASK_SIZE, _MASK_SIZE
        return torch.ones(shape, dtype=torch.bool, device="cpu").triu(1).to(device)
