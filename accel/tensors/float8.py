"""Static per-tensor quantisation to a float8: its arguments, and its arithmetic in plain torch."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from ..base import torch_internals
from ..platforms import registry
from ..platforms.platform import Platform
from . import arguments, dtypes, flat

_LEAST_SCALE, _MOST_SCALE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def quantize(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    most = torch.finfo(dtype).max
    return (values.float() / scale.view(())).clamp(-most, most).to(dtype)


@functools.cache
def _native_dtype(platform: Platform, device: torch.device) -> torch.dtype | None:
    return platform.fp8_dtype(device)


def is_native(platform: Platform, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a kernel on that device can convert to it."""
    return dtype is _native_dtype(platform, device)


def dtype_for(device: torch.device, out_dtype: Any) -> torch.dtype:
    if out_dtype is None:
        out_dtype = _native_dtype(registry.platform_of_tensors(device.type), device)
        if out_dtype is None:
            raise ValueError(f"{device} has no float8 dtype of its own: give out_dtype")
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in dtypes.FLOAT8:
        raise TypeError(f"with a scale, out_dtype must be a float8 dtype, not {out_dtype!r}")
    return out_dtype


def scale_for(like: Tensor, scale: Any, name: str = "scale") -> Tensor:
    if arguments.is_number(scale):
        if not is_scale(scale):
            raise ValueError(f"{name} must be positive and within float32's range, not {scale}")
        return like.new_full((), scale, dtype=torch.float32)
    if not isinstance(scale, Tensor):
        raise TypeError(f"{name} must be a number or a tensor, not {type(scale).__name__}")
    arguments.check_tensor(scale, "scale by")
    if scale.numel() != 1 or scale.dtype is not torch.float32 or scale.device != like.device:
        raise ValueError(
            f"{name} must be one float32 on {like.device}, not {scale.numel()} of {scale.dtype}"
            f" on {scale.device}"
        )
    return flat.dense(scale)


def is_scale(number: float) -> bool:
    return _LEAST_SCALE <= number <= _MOST_SCALE


def result_dtype(like: Tensor, scale: Any, out_dtype: Any) -> torch.dtype | None:
    """With a scale or without. None if an argument is bad. The compiler can trace it."""
    if scale is None:
        return like.dtype if out_dtype is None or out_dtype == like.dtype else None
    if isinstance(scale, Tensor):
        is_good = scale.numel() == 1 and (scale.dtype, scale.device) == (torch.float32, like.device)
    else:
        is_good = arguments.is_number(scale) and is_scale(scale)
    return _dtype_or_none(like.device, out_dtype) if is_good else None


@torch_internals.constant_to_compiler
def _dtype_or_none(device: torch.device, out_dtype: object) -> torch.dtype | None:
    with contextlib.suppress(TypeError, ValueError):
        return dtype_for(device, out_dtype)
    return None
