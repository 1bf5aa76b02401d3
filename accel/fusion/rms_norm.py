"""The public `all_reduce_rms_norm`."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup

from ..base.torch_internals import untraced
from .rms_norm_dispatch import perform


def all_reduce_rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(total)` over the last dimension, and `total = all_reduce(x) + residual`.

    With `scale`, the first is divided by it and saturated to `out_dtype`, by default the platform's
    float8. No argument is written to. If a gradient is needed, nothing is fused.
    """
    if is_dynamo_compiling():
        from . import traced

        if traced.takes(group, x, weight, eps, residual, scale, out_dtype):
            return traced.all_reduce_rms_norm(x, weight, eps, residual, scale, out_dtype, group)
    return untraced(perform)(x, weight, eps, residual, scale, out_dtype, False, group)
