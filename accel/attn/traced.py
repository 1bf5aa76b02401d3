"""Defines the custom operator `accel::attention`, so that torch.compile can trace attention.

Only traced code and the fusion pass import this module.
"""

from typing import Any, cast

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
    """Implements `accel.attention` while torch.compile is tracing.

    Returns None if an argument is invalid, or if a backend is forced and gradients are needed. The
    caller then breaks the graph, and the call runs or raises as it does in eager mode.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return None
    q, k, v = arguments.as_autocast([q, k, v], checks.CASTABLE)
    dtype = fp8.result_dtype(q, output_scale, out_dtype)
    if dtype is None or checks.problem(q, k, v, is_causal, scale) is not None:
        return None
    if backend is not None and not isinstance(backend, str):
        return None
    if arguments.is_number(output_scale):
        output_scale = q.new_full((), output_scale, dtype=torch.float32)
    if not arguments.needs_gradient(q, k, v, output_scale):
        options = is_causal, scale, output_scale, dtype, backend, ""
        return cast(Tensor, torch.ops.accel.attention(q, k, v, *options))
    if (_forced() if backend is None else backend.lower()) != "auto":
        return None
    # accel's operator has no backward. Use torch's attention, whose backward torch can compile.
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
    """Runs attention when the compiled graph executes.

    If the fusion pass inserted this call, `site` is the id under which to record how it ran, for
    `accel.fusion.Backend.report`. Otherwise `site` is empty.
    """
    found, is_fused = perform(q, k, v, is_causal, scale, output_scale, out_dtype, backend)
    if site:
        fusion_stats.runs[site].add((q.shape[0] * q.shape[2], is_fused))
    # The strides must equal those of the fake result below, even in dimensions of size 1.
    return found.as_strided(found.shape, heads.strides_by_token(found.shape))


@_attention.register_fake
def _result(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    return heads.new_result(q, v, options[3])
