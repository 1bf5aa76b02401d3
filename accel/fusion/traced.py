"""Defines the custom operator `accel::all_reduce_rms_norm`, for torch.compile.

Only traced code and the fusion pass import this module.
"""

from typing import Any

import torch
from torch import Tensor

from ..collectives import traced
from ..tensors import arguments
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
) -> tuple[Tensor, Tensor]:
    """Calls the fused operator, or separate differentiable operations if a gradient is needed."""
    out_dtype = checks.out_dtype_if_valid(x, weight, eps, residual, scale, out_dtype)
    if arguments.is_number(scale):
        scale = x.new_full((), scale, dtype=torch.float32)
    if arguments.needs_gradient(x, weight, residual, scale):
        total = traced.all_reduce(x, "sum", group, None, None)
        return Norm(weight, eps, residual, scale, out_dtype).apply(total)
    operands, (name, _) = (x, weight, eps, None, residual, scale), traced.name_and_size(group)
    out, total = traced.operators().all_reduce_rms_norm(*operands, out_dtype, False, name, "")
    return out, total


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
    """Runs `all_reduce_rms_norm` on the group named `group` when the compiled graph executes.

    With dynamic shapes, torch turns a module's float attribute into a tensor. An epsilon of that
    kind arrives as `variable_eps`, and overrides `eps`.
    """
    eps = eps if variable_eps is None else variable_eps.item()
    members = traced.group_for(group)
    return perform(x, weight, eps, residual, scale, out_dtype, rounds_first, members, site)


def _fake_results(x: Tensor, *given: Any) -> tuple[Tensor, Tensor]:
    *_, out_dtype, _, _, _ = given
    return x.new_empty(x.shape, dtype=out_dtype), x.new_empty(x.shape)


traced.register(_all_reduce_rms_norm, _fake_results)
