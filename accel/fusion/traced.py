"""all_reduce_rms_norm as an operator, for torch.compile. Only traced code imports this module."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .. import traced
from ..norm import Norm
from . import checks, rms_norm

# What the compiler traces.


def takes(
    x: Any, weight: Any, eps: Any, residual: Any, scale: Any, out_dtype: Any, group: Any
) -> bool:
    """Otherwise the call is a graph break, and raises as it would without the compiler."""
    if not traced.has_name(group):
        return False
    if not isinstance(x, Tensor) or not x.ndim or not checks.is_number(eps) or eps < 0:
        return False
    if not _is_like(weight, x, x.shape[-1:]):
        return False
    if residual is not None and not _is_like(residual, x, x.shape):
        return False
    if scale is None:
        return out_dtype is None or out_dtype == x.dtype
    if isinstance(scale, Tensor):
        is_scale = scale.numel() == 1 and scale.dtype == torch.float32
    else:
        is_scale = checks.is_number(scale) and checks.is_scale(scale)
    return is_scale and _float8(x.device, out_dtype) is not None


def all_reduce_rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Any, scale: Any, out_dtype: Any, group: Any
) -> tuple[Tensor, Tensor]:
    out_dtype = x.dtype if scale is None else _float8(x.device, out_dtype)
    if checks.is_number(scale):
        scale = x.new_full((), scale, dtype=torch.float32)
    if rms_norm.needs_gradient(x, weight, residual, scale):
        total = traced.all_reduce(x, "sum", group, None, None)
        return Norm(weight, eps, residual, scale, out_dtype).apply(total)
    operands, options = (x, weight, eps, None, residual, scale), (False, traced.place(group)[0], "")
    out, total = traced.operators().all_reduce_rms_norm(*operands, out_dtype, *options)
    return out, total


def _is_like(value: object, x: Tensor, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and value.dtype == x.dtype


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _float8(device: torch.device, out_dtype: object) -> torch.dtype | None:
    with contextlib.suppress(TypeError, ValueError):
        return checks.float8_for(device, out_dtype)
    return None


# The operator.


def _all_reduce_rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    variable_eps: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    out_dtype: torch.dtype,
    rounds_first: bool,
    group: str,
    site: str,
) -> tuple[Tensor, Tensor]:
    """With dynamic shapes, torch makes a tensor of a module's float: `variable_eps`."""
    eps = eps if variable_eps is None else variable_eps.item()
    members = traced.group_for(group)
    return rms_norm.perform(x, weight, eps, residual, scale, out_dtype, rounds_first, members, site)


def _results(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, out_dtype, _, _, _ = arguments
    return x.new_empty(x.shape, dtype=out_dtype), x.new_empty(x.shape)


traced.register(_all_reduce_rms_norm, _results)
