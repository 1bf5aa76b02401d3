"""The public calls."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..base.torch_internals import untraced
from ..platforms import registry
from . import checks
from .choice import Selection, choose
from .dispatch import perform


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
