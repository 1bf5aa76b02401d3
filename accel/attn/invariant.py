"""The backend "invariant", whose bits do not depend on how many heads a rank has."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..platforms.attention import AttentionBackend, AttentionCall

if TYPE_CHECKING:
    from torch import Tensor

NAME = "invariant"


class InvariantAttention(AttentionBackend):
    """Runs the best backend on one key head at a time. Kernels divide their work by the shapes."""

    name = NAME

    def __init__(self, choose: Callable[[AttentionCall], AttentionBackend]) -> None:
        self._choose = choose

    def run(self, call: AttentionCall) -> Tensor:
        import torch

        from ..tensors.flat import fresh

        key_heads = call.k.shape[1]
        share, results = call.q.shape[1] // key_heads, []
        for head in range(key_heads):
            heads, mask = slice(head * share, (head + 1) * share), call.attn_mask
            k, v = (fresh(t[:, head : head + 1]) for t in call[1:3])
            mask = mask[:, heads] if mask is not None and mask.shape[1] > 1 else mask
            part = call._replace(q=fresh(call.q[:, heads]), k=k, v=v, attn_mask=mask)
            part = part._replace(output_scale=None, out_dtype=call.q.dtype)
            results.append(self._choose(part).run(part))
        return torch.cat(results, 1)
