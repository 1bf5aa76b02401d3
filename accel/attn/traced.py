"""attention as an operator, for torch.compile. Only traced code imports this module."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base import fusion_stats, settings, torch_internals
from ..platforms import fp8
from ..tensors import arguments, float8, heads
from . import checks
from .dispatch import perform

_forced = torch_internals.constant_to_compiler(settings.attention_backend)


def attention(
    q: Any,
    k: Any,
    v: Any,
    is_causal: Any,
    scale: Any,
    output_scale: Any,
    out_dtype: Any,
    backend: Any,
) -> Tensor | None:
    """None for a call that must be a graph break, and so runs or raises as it would without one."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return None
    q, k, v = checks.as_autocast(q, k, v)
    dtype = fp8.result_dtype(q, output_scale, out_dtype)
    if dtype is None or checks.problem(q, k, v, is_causal, scale) is not None:
        return None
    if backend is not None and not isinstance(backend, str):
        return None
    if arguments.is_number(output_scale):
        output_scale = q.new_full((), output_scale, dtype=torch.float32)
    if not arguments.needs_gradient(q, k, v, output_scale):
        found: Tensor = torch.ops.accel.attention(
            q, k, v, is_causal, scale, output_scale, dtype, backend, ""
        )
        return found
    if (_forced() if backend is None else backend.lower()) != "auto":
        return None
    # torch's own choice, whose backward it can compile.
    found = functional.scaled_dot_product_attention(
        q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True
    )
    found = found if output_scale is None else float8.quantize(found, output_scale, dtype)
    return heads.by_token(found)


@torch.library.custom_op("accel::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    scale: float | None,
    output_scale: Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None,
    site: str,
) -> Tensor:
    """`site` names a rewrite of the pass, for its report."""
    found, is_fused = perform(q, k, v, is_causal, scale, output_scale, out_dtype, backend)
    if site:
        fusion_stats.runs[site].add((q.shape[0] * q.shape[2], is_fused))
    # The compiler has been promised the strides of dimensions of size 1 too.
    return found.as_strided(found.shape, heads.strides_by_token(found.shape))


@_attention.register_fake
def _result(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    return heads.new_result(q, v, options[3])
