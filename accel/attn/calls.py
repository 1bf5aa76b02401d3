"""The public calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..base.torch_internals import untraced
from ..platforms import registry
from ..tensors import float8
from . import checks
from .choice import Selection, choose


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    output_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """torch's `scaled_dot_product_attention` with grouped heads, on the platform's best kernel.

    The tensors are [batch, heads, length, head size]. With `output_scale`, the result is divided by
    it and saturated to `out_dtype`, by default the platform's float8. `backend` forces a kernel.
    """
    arguments = q, k, v, is_causal, scale, output_scale, out_dtype, backend
    if is_dynamo_compiling():
        from . import traced

        if (result := traced.attention(*arguments)) is not None:
            return result
    return untraced(perform)(*arguments)[0]


def select_attention_backend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    output_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Selection:
    """Which backend `attention` would use for these arguments, and why not an earlier one."""
    checks.check_backend(backend)
    call = checks.call_for(q, k, v, is_causal, scale, output_scale, out_dtype)
    platform = registry.platform_of_tensors(q.device.type)
    chosen, declined = choose(platform, call, backend)
    return Selection(chosen.name, declined)


def perform(*arguments: Any) -> tuple[Tensor, bool]:
    """Takes the arguments of `attention`. Says too whether the kernel itself quantised."""
    *operands, wanted = arguments
    checks.check_backend(wanted)
    call = checks.call_for(*operands)
    platform = registry.platform_of_tensors(call.q.device.type)
    backend = choose(platform, call, wanted)[0]
    result = checks.checked_result(backend.run(call), call, backend.name)
    if call.output_scale is None or result.dtype is call.out_dtype:
        return by_token(result), call.output_scale is not None
    quantize = float8.quantize if call.needs_gradient else platform.quantize_heads
    return by_token(quantize(result, call.output_scale, call.out_dtype)), False


def by_token(heads: Tensor) -> Tensor:
    """With each token's heads together, as the projection that follows wants them."""
    if heads.stride() == strides_by_token(heads.shape):
        return heads
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


def new_result(q: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    """Laid out `by_token`."""
    shape = *q.shape[:3], v.shape[3]
    return torch.empty_strided(shape, strides_by_token(shape), dtype=dtype, device=q.device)


def strides_by_token(shape: Sequence[int]) -> tuple[int, ...]:
    _, heads, length, size = shape
    return length * heads * size, size, heads * size, 1
