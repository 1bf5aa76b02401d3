"""Checks the arguments of all_reduce_rms_norm."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from .. import arguments, dtypes, flat, registry, torch_internals
from ..norm import DTYPES, Norm

_LEAST_SCALE, _MOST_SCALE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def norm_for(
    x: Any, weight: Any, eps: Any, residual: Any, scale: Any, out_dtype: Any, rounds_first: bool
) -> Norm:
    _check_tensor("x", x)
    if x.dtype not in DTYPES and x.dtype is not torch.float64:
        raise TypeError(f"x must be float16, bfloat16, float32 or float64, not {x.dtype}")
    shape = x.shape
    if not shape or not shape[-1]:
        raise ValueError(f"x needs values in a last dimension to norm, not shape {tuple(shape)}")
    if not is_number(eps):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}")
    weight = _like(x, "weight", weight, shape[-1:])
    residual = None if residual is None else _like(x, "residual", residual, shape)
    if scale is not None:
        out_dtype = float8_for(x.device, out_dtype)
        return Norm(weight, eps, residual, scale_for(x, scale), out_dtype, rounds_first)
    if out_dtype is not None and out_dtype is not x.dtype:
        raise ValueError(f"out_dtype={out_dtype} needs a scale: without one, the output is like x")
    return Norm(weight, eps, residual, None, x.dtype, rounds_first)


def usual_out_dtype(
    x: Any, weight: Any, eps: Any, residual: Any, scale: Any, out_dtype: Any
) -> torch.dtype | None:
    """None unless the arguments' kinds and shapes are right. The compiler can trace it."""
    if not isinstance(x, Tensor) or not x.ndim or not is_number(eps) or not 0 <= eps < math.inf:
        return None
    shape, dtype = x.shape, x.dtype
    if not _has(weight, shape[-1:], dtype) or not (
        residual is None or _has(residual, shape, dtype)
    ):
        return None
    if scale is None:
        return dtype if out_dtype is None or out_dtype == dtype else None
    return float8_if_scaled(x.device, scale, out_dtype)


def float8_if_scaled(device: torch.device, scale: Any, out_dtype: Any) -> torch.dtype | None:
    """None if either argument is bad."""
    if isinstance(scale, Tensor):
        is_good = scale.numel() == 1 and scale.dtype == torch.float32
    else:
        is_good = is_number(scale) and is_scale(scale)
    return _float8_or_none(device, out_dtype) if is_good else None


@torch_internals.constant_to_compiler
def _float8_or_none(device: torch.device, out_dtype: object) -> torch.dtype | None:
    with contextlib.suppress(TypeError, ValueError):
        return float8_for(device, out_dtype)
    return None


def _has(value: object, shape: torch.Size, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and value.dtype == dtype


def float8_for(device: torch.device, out_dtype: Any) -> torch.dtype:
    if out_dtype is None:
        out_dtype = registry.platform_for(device.type).fp8_dtype(device)
        if out_dtype is None:
            raise ValueError(f"{device} has no float8 dtype of its own: give out_dtype")
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in dtypes.FLOAT8:
        raise TypeError(f"with a scale, out_dtype must be a float8 dtype, not {out_dtype!r}")
    return out_dtype


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def is_scale(number: float) -> bool:
    return _LEAST_SCALE <= number <= _MOST_SCALE


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    arguments.check_tensor(value, "norm")


def _like(x: Tensor, name: str, value: Tensor, shape: torch.Size) -> Tensor:
    _check_tensor(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(value.shape)}")
    if value.dtype is not x.dtype or value.device != x.device:
        raise TypeError(f"{name} is {value.dtype} on {value.device}, but x {x.dtype} on {x.device}")
    return dense(value)


def dense(tensor: Tensor) -> Tensor:
    return tensor if flat.is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def scale_for(x: Tensor, scale: Any) -> Tensor:
    if is_number(scale):
        if not is_scale(scale):
            raise ValueError(f"scale must be positive and within float32's range, not {scale}")
        return x.new_full((), scale, dtype=torch.float32)
    if not isinstance(scale, Tensor):
        raise TypeError(f"scale must be a number or a tensor, not {type(scale).__name__}")
    arguments.check_tensor(scale, "scale by")
    if scale.numel() != 1 or scale.dtype is not torch.float32 or scale.device != x.device:
        raise ValueError(
            f"scale must be one float32 on {x.device}, not {scale.numel()} of {scale.dtype}"
            f" on {scale.device}"
        )
    return dense(scale)
