"""Defines the operators `all_reduce_rms_norm` and `quantize_nvfp4`, for torch.compile.

Only traced code and the fusion pass import this module.
"""

from typing import Any

import torch
from torch import Tensor

from ..collectives import traced
from ..platforms import fp8
from ..tensors import arguments, float8, nvfp4
from ..tensors.norm import Norm
from . import checks
from .rms_norm_dispatch import perform

# Functions that torch.compile traces.


def can_compile(group: Any, *given: Any) -> bool:
    """Returns whether the call can be traced: its group has a name and its arguments look valid.

    If not, the caller breaks the graph, and the call runs or raises as it does in eager mode.
    """
    return traced.has_name(group) and checks.out_dtype_if_valid(*given) is not None


def all_reduce_rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Any, scale: Any, out_dtype: Any, group: Any
) -> tuple[Any, Tensor]:
    """Calls the fused operator, or separate differentiable operations if a gradient is needed."""
    out_dtype = checks.out_dtype_if_valid(x, weight, eps, residual, scale, out_dtype)
    scale, is_nvfp4 = float8.as_tensor(x, scale), out_dtype == nvfp4.DTYPE
    if arguments.needs_gradient(x, weight, residual, scale):
        total = traced.all_reduce(x, "sum", group, None, None)
        out, total = Norm(weight, eps, residual, None if is_nvfp4 else scale, out_dtype).apply(
            total
        )
        return (nvfp4.encode(out, scale) if is_nvfp4 else out), total
    operands, (name, _) = (x, weight, eps, None, residual, scale), traced.name_and_size(group)
    out, scales, total = traced.operators().all_reduce_rms_norm(*operands, out_dtype, 0, name, "")
    return ((out, scales) if is_nvfp4 else out), total


# The operators.


@torch.library.custom_op("accel::quantize_nvfp4", mutates_args=())
def _quantize_nvfp4(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return fp8.encode_nvfp4(x, scale)


_quantize_nvfp4.register_fake(lambda x, scale: nvfp4.empty(x))


def _all_reduce_rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    variable_eps: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    out_dtype: torch.dtype,
    weighting: int,
    group: str,
    site: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs `all_reduce_rms_norm` on the group named `group` when the compiled graph executes.

    Returns the norm, its block scales, and the sum. The scales are empty unless it is NVFP4.

    With dynamic shapes, torch turns a module's float attribute into a tensor. An epsilon of that
    kind arrives as `variable_eps`, and overrides `eps`.
    """
    eps = eps if variable_eps is None else variable_eps.item()
    members = traced.group_for(group)
    out, total = perform(x, weight, eps, residual, scale, out_dtype, weighting, members, site)
    return (out[0], out[1], total) if out_dtype == nvfp4.DTYPE else (out, x.new_empty(0), total)


def results(x: Tensor, *given: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates what the operator returns for these arguments."""
    *_, out_dtype, _, _, _ = given
    if out_dtype == nvfp4.DTYPE:
        return *nvfp4.empty(x), x.new_empty(x.shape)
    return x.new_empty(x.shape, dtype=out_dtype), x.new_empty(0), x.new_empty(x.shape)


traced.register(_all_reduce_rms_norm, results)
