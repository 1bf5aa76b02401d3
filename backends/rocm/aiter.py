"""The attention backend that calls AITER, AMD's library of kernels, if that is installed.

Importing this module imports neither AITER nor torch.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from accel.platforms.attention import AttentionCall, widened
from accel.platforms.platform import Platform

from ..gpu.attention.libraries import LibraryAttention, without_unseen_keys

if TYPE_CHECKING:
    from torch import Tensor

_ARCHITECTURES = ("gfx942", "gfx950")
_LARGEST_HEAD = 256


class AiterAttention(LibraryAttention):
    name, title = "aiter", "AITER"
    _function = "flash_attn_func"

    def __init__(self, platform: Platform) -> None:
        self._architecture = functools.cache(platform.get_device_architecture)

    def _lacks(self, call: AttentionCall) -> str | None:
        if (architecture := self._architecture(call.q.device)) not in _ARCHITECTURES:
            return f"it serves {' and '.join(_ARCHITECTURES)}, not {architecture}"
        is_too_wide = call.q.shape[3] > _LARGEST_HEAD
        return f"the head size must be at most {_LARGEST_HEAD}" if is_too_wide else None

    def run(self, call: AttentionCall) -> Tensor:
        import torch

        by_token = (t.transpose(1, 2).contiguous() for t in widened(without_unseen_keys(call))[:3])
        # It launches on the current device, and insists on statistics if gradients are enabled.
        with torch.cuda.device_of(call.q), torch.no_grad():
            found: Tensor = self._load()(*by_token, softmax_scale=call.scale, causal=call.is_causal)
        return found.transpose(1, 2)
