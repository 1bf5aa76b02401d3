"""The attention backend that calls AITER, AMD's library of kernels, if that is installed.

Importing this module imports neither AITER nor torch.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from accel.platforms.attention import AttentionBackend, AttentionCall, widened
from accel.platforms.platform import Platform

if TYPE_CHECKING:
    from torch import Tensor

_ARCHITECTURES = ("gfx942", "gfx950")
_LARGEST_HEAD = 256


class AiterAttention(AttentionBackend):
    name = "aiter"
    features = ("float8_cache",)
    _gives_way = _is_steady = True

    def __init__(self, platform: Platform) -> None:
        self._architecture = functools.cache(platform.get_device_architecture)

    def unusable_reason(self) -> str | None:
        return None if _is_installed() else "AITER is not installed"

    def declines(self, call: AttentionCall) -> str | None:
        q, k, v = call[:3]
        if (architecture := self._architecture(q.device)) not in _ARCHITECTURES:
            return f"it serves {' and '.join(_ARCHITECTURES)}, not {architecture}"
        if call.needs_gradient or q.dtype.itemsize != 2:
            return "it takes only float16 and bfloat16, without gradients"
        if not (q.numel() and v.numel()):
            return "a tensor is empty"
        if q.shape[3] != v.shape[3] or q.shape[3] > _LARGEST_HEAD:
            return f"q and v must share one head size, of at most {_LARGEST_HEAD}"
        if call.is_causal and q.shape[2] > k.shape[2]:
            return "its causal mask needs at least as many keys as queries"
        loaded = _load()
        return loaded if isinstance(loaded, str) else None

    def run(self, call: AttentionCall) -> Tensor:
        import torch

        q, k, v = widened(call)[:3]
        if call.is_causal:
            # AITER aligns its mask with the last key, and accel with the first. They agree once the
            # keys that no query sees are cut off.
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        by_token = (tensor.transpose(1, 2).contiguous() for tensor in (q, k, v))
        # It launches on the current device, and insists on statistics if gradients are enabled.
        with torch.cuda.device_of(q), torch.no_grad():
            found: Tensor = _load()(*by_token, softmax_scale=call.scale, causal=call.is_causal)
        return found.transpose(1, 2)


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("aiter") is not None


@functools.cache
def _load() -> Any:
    """Returns AITER's function, or why it is missing. Its import starts the GPU's runtime."""
    try:
        # Another package on PyPI has the same name, and lacks this function.
        return importlib.import_module("aiter").flash_attn_func
    except Exception as error:
        return f"AITER cannot be loaded: {error!r}"
